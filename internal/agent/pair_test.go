package agent

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"caserver/internal/pki"
)

func selfSigned(t *testing.T) *credential {
	t.Helper()
	key := must(pki.GenerateKey(pki.KeyTypeP256))
	template := &x509.Certificate{SerialNumber: pki.NewSerial().Int()}
	der := must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	return newCredential(key, []*x509.Certificate{must(x509.ParseCertificate(der))})
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantMode(t *testing.T, path string, want fs.FileMode) {
	t.Helper()
	if got := must(os.Stat(path)).Mode(); got != want {
		t.Errorf("%s has mode %v, want %v", path, got, want)
	}
}

func namesIn(dir string) (names []string) {
	for _, entry := range must(os.ReadDir(dir)) {
		names = append(names, entry.Name())
	}
	return names
}

func TestKeyMatchesCertificateWhereverASwapIsCutShort(t *testing.T) {
	for done := 0; ; done++ {
		// The two files are in different folders, one of them behind a link.
		certificates, keys := t.TempDir(), filepath.Join(t.TempDir(), "keys")
		check(t, os.Symlink(t.TempDir(), keys))
		p := newPair(filepath.Join(certificates, "server.crt"), filepath.Join(keys, "server.key"), nil)
		old, next := selfSigned(t), selfSigned(t)
		check(t, p.save(old))
		check(t, p.prepareSwap(old, next))
		steps := p.swapSteps()
		if done > len(steps) {
			return
		}
		for _, step := range steps[:done] {
			check(t, step())
		}
		// The next run is killed too, after each of its own steps.
		for _, step := range append([]func() error{func() error { return nil }}, p.swapSteps()...) {
			check(t, step())
			if _, err := tls.LoadX509KeyPair(p.certificate.path, p.key.path); err != nil {
				t.Fatalf("after %d steps: %v", done, err)
			}
			wantMode(t, p.key.path, 0o600)
			wantMode(t, p.certificate.path, 0o644)
		}
		check(t, p.finishSwap())
		if !next.equal(p.load()) || !must(os.Lstat(p.key.path)).Mode().IsRegular() || !must(os.Lstat(p.certificate.path)).Mode().IsRegular() {
			t.Errorf("after %d steps, the next run did not end with the new pair as plain files", done)
		}
		if left := slices.Concat(namesIn(certificates), namesIn(keys)); len(left) != 2 {
			t.Errorf("after %d steps, these are left: %v", done, left)
		}
	}
}

func TestSwapThatWasNotCommittedIsClearedAway(t *testing.T) {
	dir := t.TempDir()
	p, old := newPair(filepath.Join(dir, "a.crt"), filepath.Join(dir, "a.key"), nil), selfSigned(t)
	check(t, p.save(old))
	check(t, p.prepareSwap(old, selfSigned(t)))
	check(t, os.Remove(p.swapPath("current")))
	check(t, p.finishSwap())
	if !old.equal(p.load()) || len(namesIn(dir)) != 2 {
		t.Errorf("the folder holds %v", namesIn(dir))
	}
}

func TestKeyKeepsADeliberateGroupAndLosesOtherReaders(t *testing.T) {
	for before, after := range map[fs.FileMode]fs.FileMode{0o640: 0o640, 0o644: 0o600, 0o660: 0o640, 0o400: 0o600} {
		dir := t.TempDir()
		p := newPair(filepath.Join(dir, "a.crt"), filepath.Join(dir, "a.key"), nil)
		check(t, p.save(selfSigned(t)))
		check(t, os.Chmod(p.key.path, before))
		check(t, p.save(selfSigned(t)))
		wantMode(t, p.key.path, after)
	}
}

func TestWriteRemovesOnlyItsOwnLeftovers(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{".a.key8674665223082153551", ".a.key.bak", "a.key1234567"} {
		check(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
	}
	check(t, file{path: filepath.Join(dir, "a.key")}.write(nil))
	if got := namesIn(dir); !slices.Equal(got, []string{".a.key.bak", "a.key", "a.key1234567"}) {
		t.Errorf("the folder holds %v", got)
	}
}
