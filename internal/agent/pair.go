package agent

import (
	"os"
	"path/filepath"

	"caserver/internal/pki"
)

// A pair keeps a certificate and its key in two files, which match at every instant.
//
// Two renames cannot change both at once, so a new key goes through a folder beside the key:
//
//	.NAME.swap/old/{certificate,key}
//	.NAME.swap/new/{certificate,key}
//	.NAME.swap/current -> old, then new
//
// Both files become links through current, one rename turns current to new, and both become plain files again.
type pair struct {
	certificate, key file
}

func newPair(certificate, key string, who *owner) pair {
	return pair{file{certificate, false, who}, file{key, true, who}}
}

func (p pair) files() []file { return []file{p.certificate, p.key} }

func (p pair) load() *credential { return parseCredential(p.certificate.read(), p.key.read()) }

func (p pair) save(c *credential) error {
	old := p.load()
	switch {
	case old == nil:
		return p.writeAt(p.certificate.path, p.key.path, c)
	case pki.SameKey(old.key.Public(), c.key.Public()):
		return p.certificate.write(c.chainPEM())
	}
	if err := p.prepareSwap(old, c); err != nil {
		return err
	}
	return p.finishSwap()
}

func (p pair) writeAt(certificate, key string, c *credential) error {
	if err := p.key.writeAt(key, c.keyPEM); err != nil {
		return err
	}
	return p.certificate.writeAt(certificate, c.chainPEM())
}

// swapPath has no link in it, so that relative links to it can be computed.
func (p pair) swapPath(names ...string) string {
	dir, base := filepath.Split(p.key.path)
	if resolved, err := filepath.EvalSymlinks(dir); err == nil {
		dir = resolved
	}
	return filepath.Join(append([]string{dir, "." + base + ".swap"}, names...)...)
}

// prepareSwap ends with the link current, whose presence commits the swap.
func (p pair) prepareSwap(old, next *credential) error {
	for side, c := range map[string]*credential{"old": old, "new": next} {
		if err := p.writeAt(p.swapPath(side, "certificate"), p.swapPath(side, "key"), c); err != nil {
			return err
		}
	}
	return pointAt(p.swapPath("current"), p.swapPath("old"))
}

// finishSwap completes a swap that was committed, and clears away one that was not.
func (p pair) finishSwap() error {
	if _, err := os.Lstat(p.swapPath()); err != nil {
		return nil
	}
	for _, step := range p.swapSteps() {
		if err := step(); err != nil {
			return err
		}
	}
	return os.RemoveAll(p.swapPath())
}

// swapSteps can be repeated from the first, however far an earlier run got.
func (p pair) swapSteps() []func() error {
	current := p.swapPath("current")
	next := parseCredential(file{path: p.swapPath("new", "certificate")}.read(), file{path: p.swapPath("new", "key")}.read())
	if _, err := os.Lstat(current); err != nil || next == nil {
		return nil
	}
	return []func() error{
		func() error { return pointAt(p.key.path, filepath.Join(current, "key")) },
		func() error { return pointAt(p.certificate.path, filepath.Join(current, "certificate")) },
		func() error { return pointAt(current, p.swapPath("new")) },
		func() error { return p.key.write(next.keyPEM) },
		func() error { return p.certificate.write(next.chainPEM()) },
		func() error { return os.Remove(current) },
	}
}
