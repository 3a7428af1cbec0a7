package signer

import (
	"errors"
	"fmt"
	"io"

	"filippo.io/age"
)

// stanzaType marks an age file key that is sealed under a master key. Its one argument is that key's ID.
const stanzaType = "caserver-master-key"

// ErrEnvelope means that encrypted data is damaged, or was not written by Encrypt for this purpose.
var ErrEnvelope = errors.New("the encrypted data is damaged")

// An envelope lets the age format use a master key.
type envelope struct {
	signer  *Signer
	keyID   string
	purpose string
	// missing is why the key that the data names is not at hand.
	missing error
}

// Encrypt returns a stream that only a holder of the master key can read or forge. It is complete once closed.
func (s *Signer) Encrypt(to io.Writer, masterKeyID, purpose string) (io.WriteCloser, error) {
	return age.Encrypt(to, &envelope{signer: s, keyID: masterKeyID, purpose: purpose})
}

// Decrypt reads what Encrypt wrote. It delivers only bytes that it has verified, and ends with an error other
// than io.EOF if any are damaged or missing.
func (s *Signer) Decrypt(from io.Reader, purpose string) (io.Reader, error) {
	e := &envelope{signer: s, purpose: purpose}
	plain, err := age.Decrypt(from, e)
	switch {
	case e.missing != nil:
		return nil, e.missing
	case err != nil:
		return nil, ErrEnvelope
	}
	return plain, nil
}

func (e *envelope) Wrap(fileKey []byte) ([]*age.Stanza, error) {
	master, err := e.signer.masterKey(e.keyID)
	if err != nil {
		return nil, err
	}
	return []*age.Stanza{{Type: stanzaType, Args: []string{e.keyID}, Body: master.aead.Seal(nil, nil, fileKey, []byte(e.purpose))}}, nil
}

func (e *envelope) Unwrap(stanzas []*age.Stanza) ([]byte, error) {
	if len(stanzas) != 1 || stanzas[0].Type != stanzaType || len(stanzas[0].Args) != 1 {
		return nil, ErrEnvelope
	}
	id := stanzas[0].Args[0]
	master, err := e.signer.masterKey(id)
	if err != nil {
		e.missing = fmt.Errorf("it is encrypted under a master key that %s does not hold (its ID is %.16s); give the file that the service had at that time", e.signer.file, id)
		return nil, e.missing
	}
	return master.aead.Open(nil, nil, stanzas[0].Body, []byte(e.purpose))
}
