package agent

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"slices"
	"strings"

	"caserver/internal/pki"
)

func (w *writer) writeCRLs(ctx context.Context) {
	for _, ca := range w.cas {
		step := "fetching the revocation list of " + ca.Name
		upToDate := w.state.CRLs[ca.Name] == ca.CRLVersion && !slices.ContainsFunc(ca.crls, w.crlIsStale)
		if upToDate || len(ca.crls) == 0 || w.backingOff(step) {
			continue
		}
		if w.succeeded(step, w.fetchCRL(ctx, ca)) {
			w.state.CRLs[ca.Name] = ca.CRLVersion
		}
	}
}

// crlIsStale reports whether a CRL file must be fetched again: it does not parse, or is in the last quarter of its
// validity, which matters to programs that check its dates.
func (w *writer) crlIsStale(f file) bool {
	der := f.read()
	if block, _ := pem.Decode(der); block != nil && !isDER(f) {
		der = block.Bytes
	}
	crl, err := x509.ParseRevocationList(der)
	return err != nil || crl.NextUpdate.Sub(w.now) < crl.NextUpdate.Sub(crl.ThisUpdate)/4
}

func isDER(f file) bool { return strings.HasSuffix(strings.ToLower(f.path), ".der") }

func (w *writer) fetchCRL(ctx context.Context, ca *managedCA) error {
	der, err := w.agent.link.GetCRL(ctx, w.state.Cluster, ca.Name)
	if err != nil {
		return fromService(err)
	}
	// etcd refuses every client while its CRL does not parse.
	if _, err := x509.ParseRevocationList(der); err != nil {
		return err
	}
	for _, f := range ca.crls {
		data := der
		if !isDER(f) {
			data = pki.Encode("X509 CRL", der)
		}
		if err := f.keep(data); err != nil {
			return err
		}
	}
	return nil
}
