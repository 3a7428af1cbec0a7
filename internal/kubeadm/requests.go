package kubeadm

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"caserver/internal/pki"
)

// A Request is one CSR that kubeadm certs generate-csr wrote.
type Request struct {
	Leaf
	CSR *pki.CSR
	// Config is the kubeconfig that waits for the certificate. It is nil for a pair of files, and where the
	// requests were carried to the signer without the keys.
	Config *Kubeconfig
}

// Requests reads the folder's CSRs. Where a key lies beside one, it must be that request's.
func (f Folder) Requests() ([]Request, error) {
	var requests []Request
	for _, leaf := range Leaves {
		if !f.has(leaf.RequestPath()) {
			continue
		}
		request := Request{Leaf: leaf}
		data, err := f.Read(leaf.RequestPath())
		if err == nil {
			request.CSR, err = pki.ParseCSR(data)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", f.Path(leaf.RequestPath()), err)
		}
		if err := f.readKeyOf(&request); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("%s: %w", f.Path(leaf.KeyPath()), err)
		}
		requests = append(requests, request)
	}
	if len(requests) == 0 {
		return nil, fmt.Errorf("%s holds none of kubeadm's requests; make them with: kubeadm certs generate-csr --kubeconfig-dir DIR --cert-dir DIR/pki", f.Dir)
	}
	return requests, nil
}

func (f Folder) readKeyOf(r *Request) error {
	data, err := f.Read(r.KeyPath())
	if err != nil {
		return err
	}
	if r.IsKubeconfig() {
		if r.Config, err = ParseKubeconfig(data); err != nil {
			return err
		}
		data = r.Config.Key
	}
	key, err := pki.ParsePrivateKey(data)
	if err == nil && !pki.SameKey(key.Public(), r.CSR.PublicKey) {
		return fmt.Errorf("it is not the key of %s; run kubeadm certs generate-csr again, into an empty folder", r.RequestPath())
	}
	return err
}

// NodeOf returns the node that the requests name, or "".
func NodeOf(requests []Request) (node string) {
	for _, r := range requests {
		if prefix, named := strings.CutSuffix(r.CommonName, "NODE"); named && len(r.CSR.CommonNames) == 1 {
			node = cmp.Or(node, strings.TrimPrefix(r.CSR.CommonNames[0], prefix))
		}
	}
	return node
}
