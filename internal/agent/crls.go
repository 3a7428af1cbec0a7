package agent

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"slices"
	"strings"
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

// crlIsStale reports whether a CRL file must be fetched again: it does not parse, or has a CRL in the last quarter of
// its validity, which matters to programs that check its dates.
func (w *writer) crlIsStale(f file) bool {
	crls, err := parseCRLs(f.read(), isDER(f))
	return err != nil || slices.ContainsFunc(crls, func(crl *x509.RevocationList) bool {
		return crl.NextUpdate.Sub(w.now) < crl.NextUpdate.Sub(crl.ThisUpdate)/4
	})
}

func isDER(f file) bool { return strings.HasSuffix(strings.ToLower(f.path), ".der") }

// parseCRLs reads one CRL as DER, or at least one as PEM.
func parseCRLs(data []byte, asDER bool) (crls []*x509.RevocationList, err error) {
	if asDER {
		crl, err := x509.ParseRevocationList(data)
		return []*x509.RevocationList{crl}, err
	}
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		crl, err := x509.ParseRevocationList(block.Bytes)
		if err != nil {
			return nil, err
		}
		crls = append(crls, crl)
	}
	if len(crls) == 0 {
		return nil, errors.New("there is no revocation list in it")
	}
	return crls, nil
}

// fetchCRL writes the one CRL that etcd reads to a DER file, and one from each trusted issuer to a PEM file.
func (w *writer) fetchCRL(ctx context.Context, ca *managedCA) error {
	for _, f := range ca.crls {
		fetch := w.agent.link.GetCRLPEM
		if isDER(f) {
			fetch = w.agent.link.GetCRL
		}
		data, err := fetch(ctx, w.state.Cluster, ca.Name)
		if err != nil {
			return fromService(err)
		}
		// etcd refuses every client while its CRL does not parse.
		if _, err := parseCRLs(data, isDER(f)); err != nil {
			return err
		}
		if err := f.keep(data); err != nil {
			return err
		}
	}
	return nil
}
