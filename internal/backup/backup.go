// Package backup is the file format of a backup.
//
// A file starts with the line "caserver backup 1". The rest is an age file under the master key, which holds a
// zstd stream. That holds one line of JSON (a store.Manifest and a boundary), and then a MIME multipart body with
// one part for each table. Both ends stream, so memory does not grow with the database.
package backup

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"strings"

	"github.com/klauspost/compress/zstd"

	"caserver/internal/signer"
	"caserver/internal/store"
)

const (
	magic = "caserver backup "
	// firstLine changes only with the layers described above. The manifest names the schema.
	firstLine  = magic + "1\n"
	bufferSize = 256 << 10
)

// ErrDamaged means that a file is not as it was written.
var ErrDamaged = errors.New("the backup is cut short or damaged; use another copy")

type header struct {
	store.Manifest
	Boundary string `json:"boundary"`
}

// Write writes a snapshot. After an error, what it wrote is a file that Open or Finish refuses.
func Write(ctx context.Context, to io.Writer, snapshot *store.Snapshot, keys *signer.Signer) error {
	out := &watchedWriter{Writer: to}
	err := write(ctx, out, snapshot, keys)
	if out.err != nil {
		return fmt.Errorf("cannot write the backup: %w", out.err)
	}
	return err
}

func write(ctx context.Context, to io.Writer, snapshot *store.Snapshot, keys *signer.Signer) error {
	if err := keys.CheckMasterKeys(snapshot.MasterKeyIDs); err != nil {
		return err
	}
	if _, err := io.WriteString(to, firstLine); err != nil {
		return err
	}
	encrypted, err := keys.Encrypt(to, snapshot.MasterKeyIDs[0], firstLine)
	if err != nil {
		return err
	}
	compressed, err := zstd.NewWriter(encrypted, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1))
	if err != nil {
		return err
	}
	parts := multipart.NewWriter(compressed)
	if err := json.NewEncoder(compressed).Encode(header{snapshot.Manifest, parts.Boundary()}); err != nil {
		return err
	}
	for _, table := range snapshot.Tables {
		part, err := parts.CreatePart(nil)
		if err != nil {
			return err
		}
		if err := snapshot.Copy(ctx, table, part); err != nil {
			return err
		}
	}
	return errors.Join(parts.Close(), compressed.Close(), encrypted.Close())
}

// A File is a backup that is being read. It is the store.Source of its manifest's tables.
type File struct {
	store.Manifest
	raw, plain   *watchedReader
	decompressor *zstd.Decoder
	parts        *multipart.Reader
}

// Open reads the start of a backup, and proves that this release and these master keys can restore it.
func Open(from io.Reader, keys *signer.Signer) (*File, error) {
	f := &File{raw: &watchedReader{Reader: from}}
	in := bufio.NewReaderSize(f.raw, bufferSize)
	switch line, _ := in.ReadSlice('\n'); {
	case f.raw.err != nil:
		return nil, f.Err()
	case !strings.HasPrefix(string(line), magic):
		return nil, errors.New("this is not a file that caserver backup wrote; if it was packed or compressed since, unpack it")
	case strings.TrimSpace(string(line)) == strings.TrimSpace(firstLine) && string(line) != firstLine:
		return nil, ErrDamaged
	case string(line) != firstLine:
		return nil, errors.New("the backup has a later format than this caserver reads; restore it with the newer release")
	}
	compressed, err := keys.Decrypt(in, firstLine)
	if errors.Is(err, signer.ErrEnvelope) {
		return nil, cmp.Or(f.Err(), ErrDamaged)
	} else if err != nil {
		return nil, fmt.Errorf("cannot read the backup: %w", err)
	}
	if f.decompressor, err = zstd.NewReader(compressed, zstd.WithDecoderConcurrency(1)); err != nil {
		return nil, err
	}
	f.plain = &watchedReader{Reader: f.decompressor}
	body := bufio.NewReaderSize(f.plain, bufferSize)
	var h header
	if line, err := body.ReadSlice('\n'); err != nil || json.Unmarshal(line, &h) != nil {
		return nil, cmp.Or(f.Err(), ErrDamaged)
	}
	f.Manifest, f.parts = h.Manifest, multipart.NewReader(body, h.Boundary)
	return f, cmp.Or(f.Restorable(), keys.CheckMasterKeys(f.MasterKeyIDs))
}

// Next returns the rows of the next table.
func (f *File) Next() (io.Reader, error) {
	part, err := f.parts.NextRawPart()
	return fullReads{part}, err
}

// Finish reads whatever is left, and fails unless the whole file was as it was written.
func (f *File) Finish() error {
	io.Copy(io.Discard, f.plain)
	return f.Err()
}

// Err says what was wrong with the file so far. It is the cause of any failure of those who read from it.
func (f *File) Err() error {
	switch {
	case f.raw.err != nil:
		return fmt.Errorf("cannot read the backup: %w", f.raw.err)
	case f.plain != nil && f.plain.err != nil:
		return ErrDamaged
	}
	return nil
}

// fullReads joins a part's small reads, each of which would be a message to the database.
type fullReads struct{ io.Reader }

func (r fullReads) Read(p []byte) (n int, err error) {
	for n < len(p) && err == nil {
		var more int
		more, err = r.Reader.Read(p[n:])
		n += more
	}
	return n, err
}

// watchedReader and watchedWriter keep a stream's own error, which the layers above it reword or hide.
type watchedReader struct {
	io.Reader
	err error
}

func (r *watchedReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if err != io.EOF {
		r.err = cmp.Or(r.err, err)
	}
	return n, err
}

type watchedWriter struct {
	io.Writer
	err error
}

func (w *watchedWriter) Write(p []byte) (int, error) {
	n, err := w.Writer.Write(p)
	w.err = cmp.Or(w.err, err)
	return n, err
}
