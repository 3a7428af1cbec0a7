package signer

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"caserver/internal/ca"
	"caserver/internal/pki"
)

func open(t *testing.T, content []byte) (*Signer, error) {
	file := filepath.Join(t.TempDir(), "master.key")
	if err := os.WriteFile(file, content, 0o600); err != nil {
		t.Fatal(err)
	}
	return Open(file)
}

// sealed returns a function that gives the same generation as it would be read from the database.
func sealed(t *testing.T, master []byte) func() *ca.Generation {
	s, err := open(t, master)
	if err != nil {
		t.Fatal(err)
	}
	key, err := GenerateKey(pki.KeyTypeP256)
	if err != nil {
		t.Fatal(err)
	}
	g := &ca.Generation{Cluster: "prod", CA: "etcd", Number: 1, KeyHash: pki.HashKey(key.Public())}
	if err := s.Seal(g, key, nil); err != nil {
		t.Fatal(err)
	}
	return func() *ca.Generation {
		return &ca.Generation{Cluster: g.Cluster, CA: g.CA, Number: g.Number, KeyHash: g.KeyHash, MasterKeyID: g.MasterKeyID, SealedKey: bytes.Clone(g.SealedKey)}
	}
}

func TestASealedKeyOpensOnlyInItsOwnRowUnderItsOwnMasterKey(t *testing.T) {
	master := NewMasterKey()
	row := sealed(t, master)
	s, _ := open(t, master)
	if key, err := s.KeyOf(row()); err != nil || pki.HashKey(key.Public()) != row().KeyHash {
		t.Fatal(err)
	}
	for name, tamper := range map[string]func(*ca.Generation){
		"cluster":    func(g *ca.Generation) { g.Cluster = "test" },
		"CA":         func(g *ca.Generation) { g.CA = "service-account" },
		"number":     func(g *ca.Generation) { g.Number++ },
		"public key": func(g *ca.Generation) { g.KeyHash[0]++ },
		"bytes":      func(g *ca.Generation) { g.SealedKey[20]++ },
	} {
		g := row()
		tamper(g)
		if _, err := s.KeyOf(g); err == nil {
			t.Errorf("the key opened with another %s", name)
		}
	}
	stranger, _ := open(t, NewMasterKey())
	if _, err := stranger.KeyOf(row()); err == nil {
		t.Error("the key opened under another master key")
	}
	if _, err := s.ServiceAccountKey(row()); err == nil {
		t.Error("a CA's key was exported")
	}
}

func TestMasterKeyFileReadsAsEditorsSaveIt(t *testing.T) {
	master := NewMasterKey()
	row, text := sealed(t, master), strings.TrimSpace(string(master))
	for _, content := range []string{text, text + "\r\n", "\ufeff" + text + "\n\n", "# production\r" + text, "# production\n  " + text + " \n", string(NewMasterKey()) + text} {
		if s, err := open(t, []byte(content)); err != nil {
			t.Error(err)
		} else if _, err := s.KeyOf(row()); err != nil {
			t.Error(err)
		}
	}
	for _, content := range []string{"", text[:30], text + text} {
		if _, err := open(t, []byte(content)); err == nil || strings.Contains(err.Error(), text[:10]) {
			t.Errorf("a file of %d bytes: %v", len(content), err)
		}
	}
}
