package pki

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"math/big"
	"strings"
)

// A Serial is a certificate's serial number, big-endian without leading zero bytes.
type Serial []byte

// NewSerial returns 134 random bits. The two bits above them are fixed, so every serial has 34 hex digits.
func NewSerial() Serial {
	serial := make(Serial, 17)
	rand.Read(serial)
	serial[0] = serial[0]&0x3f | 0x40
	return serial
}

// SerialOf converts a certificate's serial number.
func SerialOf(number *big.Int) Serial { return number.Bytes() }

// Int converts a serial for crypto/x509.
func (s Serial) Int() *big.Int { return new(big.Int).SetBytes(s) }

func (s Serial) String() string { return hex.EncodeToString(s) }

// ParseSerial reads hex in the spellings of openssl: "serial=4A0F", "4a:0f", "0x4a0f" and "18959 (0x4a0f)".
func ParseSerial(text string) (Serial, error) {
	digits := strings.ToLower(strings.Join(strings.Fields(text), ""))
	digits = strings.TrimPrefix(strings.TrimPrefix(digits, "serial="), "serialnumber:")
	if _, inner, found := strings.Cut(digits, "(0x"); found {
		digits = strings.TrimSuffix(inner, ")")
	}
	digits = strings.ReplaceAll(strings.TrimPrefix(digits, "0x"), ":", "")
	if len(digits) <= 42 && strings.Trim(digits, "0123456789abcdef") == "" {
		if number, ok := new(big.Int).SetString(digits, 16); ok && number.Sign() > 0 {
			return SerialOf(number), nil
		}
	}
	return nil, fmt.Errorf("%.24q is not a serial; give the hex digits that openssl x509 -noout -serial prints", text)
}
