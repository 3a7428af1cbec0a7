package client

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"strings"

	"caserver/openapi"
)

// FetchTrust establishes first trust from the trust_sha256 of an enrolment token, and returns that root as PEM.
// It sends no credential, since the connection is not verified: the hash alone vouches for the reply.
func FetchTrust(ctx context.Context, url, fingerprint string) ([]byte, error) {
	c, err := New(Config{URL: url})
	if err != nil {
		return nil, err
	}
	defer c.Close()
	c.transport.TLSClientConfig = &tls.Config{InsecureSkipVerify: true}
	fingerprint = strings.ReplaceAll(strings.TrimPrefix(strings.ToLower(strings.TrimSpace(fingerprint)), "sha256:"), ":", "")
	rest, err := c.GetTrust(ctx, openapi.GetTrustParams{SHA256: fingerprint})
	if err != nil {
		return nil, err
	}
	if block, _ := pem.Decode(rest); block != nil {
		if sum := sha256.Sum256(block.Bytes); hex.EncodeToString(sum[:]) == fingerprint {
			return pem.EncodeToMemory(block), nil
		}
	}
	return nil, errors.New("the service's root does not match the trust hash; check the URL and the hash")
}
