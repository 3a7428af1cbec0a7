package cli

import (
	"bytes"
	"crypto"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"
	"sigs.k8s.io/yaml"

	"caserver/internal/pki"
)

// maxInput bounds a file of keys, certificates or settings.
const maxInput = 1 << 20

// readInput reads a file, or standard input for "-". Pipes are welcome, so that a key need not touch a disk.
func (a *app) readInput(path string, limit int64) ([]byte, error) {
	in := a.stdin
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		in = file
	}
	data, err := io.ReadAll(io.LimitReader(in, limit+1))
	if int64(len(data)) > limit {
		return nil, fmt.Errorf("%s is larger than %d MiB; check that it is the right file", inputName(path), limit>>20)
	}
	return data, err
}

func inputName(path string) string {
	if path == "-" {
		return "standard input"
	}
	return path
}

// parseInput reads a file here, before any of it is sent, so that a private key given by mistake stays on this machine.
func parseInput[T any](a *app, path string, parse func([]byte) (T, error)) (T, error) {
	return parseLargeInput(a, path, maxInput, parse)
}

func parseLargeInput[T any](a *app, path string, limit int64, parse func([]byte) (T, error)) (value T, err error) {
	data, err := a.readInput(path, limit)
	if err != nil {
		return value, err
	}
	if value, err = parse(data); err != nil {
		err = fmt.Errorf("%s: %w", inputName(path), err)
	}
	return value, err
}

// readDocument reads JSON or YAML, and refuses a field that T lacks.
func readDocument[T any](a *app, path string) (T, error) {
	return parseInput(a, path, func(data []byte) (value T, err error) {
		text := []byte(pki.Text(data))
		var fields map[string]any
		if yaml.Unmarshal(text, &fields) == nil && len(fields) == 0 {
			return value, errors.New("it is empty")
		}
		return value, yaml.UnmarshalStrict(text, &value)
	})
}

func keyPEM(key crypto.Signer) (string, error) {
	encoded, err := pki.EncodePrivateKey(key)
	return string(encoded), err
}

// The modes of the files that commands write.
const (
	publicMode  fs.FileMode = 0o644
	privateMode fs.FileMode = 0o600
)

// An output is standard output, or a file that appears whole or not at all.
type output struct {
	stdout io.Writer
	path   string
	mode   fs.FileMode
}

// openOutput is called before the service is, so that a path which cannot be written wastes no token or certificate.
func (a *app) openOutput(path string, mode fs.FileMode) (output, error) {
	if path == "" || path == "-" {
		return output{stdout: a.stdout}, nil
	}
	// Renaming over a link would leave its target, which programs may read, as it was.
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	out := output{path: path, mode: mode}
	if info, err := os.Stat(path); err == nil {
		if !info.Mode().IsRegular() {
			return out, fmt.Errorf("%s is not a regular file; name a file, or - for standard output", path)
		}
		if old, _ := a.readInput(path, maxInput); mode == publicMode && holdsKey(old) {
			return out, fmt.Errorf("%s holds a private key, which writing there would destroy; name another file", path)
		}
	}
	// The test file is removed at once, so that a command killed while it waits leaves nothing.
	trial, err := out.begin()
	if err != nil {
		return out, err
	}
	return out, trial.Cleanup()
}

func holdsKey(data []byte) bool {
	_, err := pki.ParsePrivateKey(data)
	return err == nil || bytes.Contains(data, []byte("PRIVATE KEY-----")) || bytes.Contains(data, []byte("client-key-data:"))
}

func (o output) isFile() bool { return o.path != "" }

func (o output) begin() (*renameio.PendingFile, error) {
	options := []renameio.Option{renameio.WithTempDir(filepath.Dir(o.path)), renameio.WithPermissions(o.mode)}
	if o.mode == publicMode {
		options = append(options, renameio.WithExistingPermissions())
	}
	file, err := renameio.NewPendingFile(o.path, options...)
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = fmt.Errorf("%s cannot be written: %w", o.path, failure.Err)
	}
	return file, err
}

func (o output) commit(data []byte) error {
	if !o.isFile() {
		if isTerminal(o.stdout) {
			data = []byte(printableLines(string(data)))
		}
		_, err := o.stdout.Write(data)
		return err
	}
	file, err := o.begin()
	if err != nil {
		return err
	}
	defer file.Cleanup()
	// A program that could read the old file must be able to read the new one. A secret never gets another owner.
	if info, err := os.Stat(o.path); err == nil && o.mode == publicMode && os.Geteuid() == 0 {
		owner := info.Sys().(*syscall.Stat_t)
		if err := file.Chown(int(owner.Uid), int(owner.Gid)); err != nil {
			return err
		}
	}
	if _, err := file.Write(data); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// save writes what fetch returns.
func (a *app) save(path string, mode fs.FileMode, fetch func() ([]byte, error)) error {
	out, err := a.openOutput(path, mode)
	if err != nil {
		return err
	}
	data, err := fetch()
	if err != nil {
		return err
	}
	return out.commit(data)
}

type outFlag struct {
	Out string `placeholder:"FILE" help:"Write to this file, wholly or not at all, in place of standard output."`
}
