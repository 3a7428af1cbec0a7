// Package pki reads and writes keys, certificates, requests, serials and names, in the forms that people send them.
// Its errors never quote the input, which may hold a private key.
package pki

import (
	"bytes"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Text returns a file's content as UTF-8 with LF line ends, whatever byte order mark and line ends it was saved with.
func Text(data []byte) string {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return strings.ReplaceAll(strings.ReplaceAll(string(text), "\r\n", "\n"), "\r", "\n")
}

// A block is one DER object and its PEM label, which is empty where the input had none.
type block struct {
	label string
	der   []byte
}

func (b block) isKey() bool { return strings.HasSuffix(b.label, "PRIVATE KEY") }

// derStart is the tag of an ASN.1 SEQUENCE, which is also the digit zero.
const derStart = 0x30

// readBlocks finds the objects in DER, in PEM, or in base64 of either. Unlike encoding/pem it needs no line
// structure, since curl -d strips the newlines and YAML indents them.
func readBlocks(data []byte) ([]block, error) {
	if len(data) > 1 && data[0] == derStart && !bytes.Contains(data, []byte("-----BEGIN ")) {
		return []block{{der: data}}, nil
	}
	text := Text(data)
	if strings.TrimSpace(text) == "" {
		return nil, errors.New("it is empty")
	}
	// Base64 has no hyphens.
	if !strings.Contains(text, "-----") {
		inner, err := decodeBase64(text)
		switch {
		case err == nil && len(inner) > 1 && inner[0] == derStart:
			return []block{{der: inner}}, nil
		case err != nil || !strings.Contains(Text(inner), "-----BEGIN "):
			return nil, errors.New("it is not PEM, DER or base64 of either")
		}
		text = Text(inner)
	}
	var blocks []block
	parts := strings.Split(text, "-----")
	for i := 0; i < len(parts); i++ {
		label, found := strings.CutPrefix(strings.ToUpper(strings.TrimLeft(parts[i], "-")), "BEGIN ")
		if !found || i == 0 {
			continue
		}
		if len(label) > 40 || i+2 >= len(parts) || !strings.HasPrefix(strings.ToUpper(parts[i+2]), "END ") {
			return nil, errors.New("a PEM block has no END line; the file was cut short")
		}
		b := block{label: strings.TrimSpace(label)}
		if strings.Contains(parts[i+1], "ENCRYPTED") {
			b.label = "ENCRYPTED PRIVATE KEY"
		} else if der, err := decodeBase64(parts[i+1]); err == nil {
			b.der = der
		} else if !b.isKey() {
			return nil, errors.New("a PEM block holds characters that are not base64; copy the file again, unchanged")
		}
		blocks = append(blocks, b)
		i += 2
	}
	if len(blocks) == 0 {
		return nil, errors.New("it holds no complete PEM block")
	}
	return blocks, nil
}

// spacing is what editors, YAML and doubly escaped JSON put between the lines of base64.
var spacing = []string{" ", "\t", "\u00a0", `\n`, `\r`}

func decodeBase64(text string) ([]byte, error) {
	for _, space := range spacing {
		text = strings.ReplaceAll(text, space, "")
	}
	return base64.StdEncoding.DecodeString(text)
}

// EncodeCertificates writes DER certificates as PEM, in order.
func EncodeCertificates(ders ...[]byte) []byte {
	var out bytes.Buffer
	for _, der := range ders {
		out.Grow(len(der)*3/2 + 64)
		pem.Encode(&out, &pem.Block{Type: "CERTIFICATE", Bytes: der})
	}
	return out.Bytes()
}

// Encode writes one PEM block.
func Encode(label string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: label, Bytes: der})
}

// describe names what a block is, for telling a user that they picked the wrong file.
func describe(b block) string {
	switch {
	case b.isKey() || b.label == "" && parseKey(b.der) != nil:
		return "a private key"
	case strings.HasSuffix(b.label, "CERTIFICATE REQUEST"):
		return "a certificate request"
	case strings.HasSuffix(b.label, "CERTIFICATE"):
		return "a certificate"
	case strings.HasSuffix(b.label, "PUBLIC KEY"):
		return "a public key"
	case b.label == "":
		return "damaged or unknown DER"
	}
	return fmt.Sprintf("a PEM block of type %q", b.label)
}
