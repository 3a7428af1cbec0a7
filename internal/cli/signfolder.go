package cli

import (
	"cmp"
	"context"
	"crypto"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"caserver/client"
	"caserver/internal/ca"
	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/openapi"
)

type signFolderCmd struct {
	Dir string `arg:"" help:"The folder that holds the kubeconfigs and pki."`
	signingFlags
	Node   string `placeholder:"NAME" help:"The registered node. Default: the one that the requests name."`
	DryRun bool   `help:"Show what would be issued, and change nothing."`
}

func (signFolderCmd) Help() string {
	return `Writes each certificate beside its request or into its kubeconfig, and adds the CA bundles, etcd's CRL and the service-account key, so that kubeadm accepts the folder in external-CA mode. If any request would be refused, none is signed. --ttl does not lengthen super-admin.conf. A node's enrolment token is revoked once all files are written.

	kubeadm certs generate-csr --config kubeadm.yaml
	caserver sign-folder /etc/kubernetes -c prod`
}

// A folderSigning holds all that will be written, so that a refusal leaves the folder as it was.
type folderSigning struct {
	*signFolderCmd
	*app
	api     *client.Client
	folder  kubeadm.Folder
	bundles map[string][]byte
	files   []plannedFile
}

type plannedFile struct {
	output
	data []byte
}

// A signedRequest is a line of the command's output.
type signedRequest struct {
	File    string `json:"file"`
	Profile string `json:"profile"`
	*openapi.SignResult

	request kubeadm.Request
}

func (c *signFolderCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	folder, err := kubeadm.OpenFolder(c.Dir)
	if err != nil {
		return err
	}
	requests, err := folder.Requests()
	if err != nil {
		return err
	}
	c.Node = cmp.Or(c.Node, kubeadm.NodeOf(requests))
	s := &folderSigning{signFolderCmd: c, app: a, api: api, folder: folder, bundles: map[string][]byte{}}
	results, err := s.dryRun(ctx, requests)
	if err == nil && !c.DryRun {
		if err = s.complete(ctx, results); err == nil {
			s.revokeEnrolmentToken(ctx)
		}
	}
	if err != nil {
		return err
	}
	return table[*signedRequest]{header: "FILE PROFILE STATUS SERIAL EXPIRES", row: func(r *signedRequest) []any {
		return []any{r.File, r.Profile, r.Status, r.Serial, cmp.Or(r.Plan, &openapi.Plan{NotAfter: r.NotAfter}).NotAfter}
	}}.print(a, 0, onePage(results))
}

// revokeEnrolmentToken ends a node's enrolment token, which could otherwise still enrol the node and read sa.key. It
// comes after the last file, since until then a run is repeated with the same token. Other credentials stay.
func (s *folderSigning) revokeEnrolmentToken(ctx context.Context) {
	if s.Token == "" {
		return
	}
	who, err := s.api.GetIdentity(ctx)
	if err != nil {
		s.note("Warning: the files are written, and the token was not revoked. If it is an enrolment token, end it with 'caserver token revoke'. The cause: %v", err)
		return
	}
	if who.Role != openapi.RoleEnroll || who.Node == "" {
		return
	}
	id := strings.TrimPrefix(who.Actor, "token:")
	if _, err := s.api.DeleteToken(ctx, id, openapi.DeleteTokenParams{}); err != nil {
		s.note("Warning: the files are written, and the enrolment token was not revoked. End it with 'caserver token revoke %s'. The cause: %v", id, err)
		return
	}
	s.note("Revoked enrolment token %s, which has done its work. To run the agent on node %s, make another.", id, who.Node)
}

func (s *folderSigning) ask(ctx context.Context, r kubeadm.Request, dryRun, wait bool) (*openapi.SignResult, error) {
	flags := signingFlags{s.inCluster, when(r.Profile != ca.SuperAdminProfile, s.TTL), wait}
	return flags.sign(ctx, s.app, s.api, r.Profile, openapi.SignRequest{CSR: string(pki.Encode("CERTIFICATE REQUEST", r.CSR.DER)), Node: s.Node, DryRun: dryRun})
}

// dryRun reports every refusal at once, before a token is spent on any request.
func (s *folderSigning) dryRun(ctx context.Context, requests []kubeadm.Request) (results []*signedRequest, err error) {
	for _, r := range requests {
		result, err := s.ask(ctx, r, true, false)
		if client.Temporary(err) || isMissing(err) || client.Code(err) == string(problem.Unauthenticated) {
			return nil, err
		} else if err != nil {
			s.note("%s: %v", s.folder.Path(r.RequestPath()), err)
			continue
		}
		path := s.folder.Path(r.CertificatePath()) + when(r.IsKubeconfig() && r.Config == nil, ".crt")
		results = append(results, &signedRequest{File: path, Profile: r.Profile, SignResult: result, request: r})
	}
	if refused := len(requests) - len(results); refused > 0 {
		return nil, fmt.Errorf("%d of %s would be refused, so none was signed", refused, count(len(requests), "request"))
	}
	return results, nil
}

func (s *folderSigning) complete(ctx context.Context, results []*signedRequest) error {
	for _, r := range results {
		if err := s.planBundle(ctx, kubeadm.CAByName(r.request.CA)); err != nil {
			return err
		}
		// A member that is told to read the CRL refuses everyone without one.
		if r.Profile == "etcd-server" {
			if err := s.planEtcdCRL(ctx); err != nil {
				return err
			}
		}
		// A folder that holds only the CSRs is not on the node, so it must not get the service-account key.
		if _, err := os.Stat(s.folder.Path(r.request.KeyPath())); r.Profile == "apiserver" && err == nil {
			if err := s.planServiceAccount(ctx); err != nil {
				return err
			}
		}
	}
	first := len(s.files)
	for _, r := range results {
		mode := publicMode
		if r.request.Config != nil {
			mode = privateMode
		}
		if err := s.plan(r.File, mode, nil); err != nil {
			return err
		}
	}
	if err := s.signAll(ctx, results); err != nil {
		return err
	}
	for i, r := range results {
		data, err := s.content(r)
		if err != nil {
			return err
		}
		s.files[first+i].data = data
	}
	for _, file := range s.files {
		if err := file.commit(file.data); err != nil {
			return err
		}
	}
	return nil
}

// signAll queues every request before it waits for any, so that an approver sees them together.
func (s *folderSigning) signAll(ctx context.Context, results []*signedRequest) (err error) {
	var pending []*signedRequest
	for _, r := range results {
		if r.SignResult, err = s.ask(ctx, r.request, false, false); err != nil {
			return fmt.Errorf("%s: %w", r.request.RequestPath(), err)
		}
		if r.Status == openapi.SignStatusPending {
			pending = append(pending, r)
			s.note("%s", s.pendingText(r.Request))
		}
	}
	if len(pending) > 0 && !s.Wait {
		return exitError{exitWaiting, fmt.Errorf("nothing is written before the approval of %s; run this again then, or add --wait", count(len(pending), "request"))}
	}
	for _, r := range pending {
		if r.SignResult, err = s.ask(ctx, r.request, false, true); err != nil {
			return fmt.Errorf("%s: %w", r.request.RequestPath(), err)
		}
	}
	return nil
}

func (s *folderSigning) content(r *signedRequest) ([]byte, error) {
	certificate, config := []byte(r.Certificate+r.Chain), r.request.Config
	if config == nil {
		return certificate, nil
	}
	config.Certificate, config.CA = certificate, s.bundles[kubeadm.KubernetesCA]
	return config.Marshal()
}

func (s *folderSigning) plan(path string, mode fs.FileMode, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	out, err := s.openOutput(path, mode)
	if err == nil {
		s.files = append(s.files, plannedFile{out, data})
	}
	return err
}

func (s *folderSigning) planBundle(ctx context.Context, ca kubeadm.CA) error {
	if s.bundles[ca.Name] != nil {
		return nil
	}
	bundle, err := s.api.GetBundle(ctx, s.Cluster, ca.Name)
	if err != nil {
		return err
	}
	s.bundles[ca.Name] = bundle
	path := s.folder.Path(ca.CertificatePath())
	if data, err := s.folder.Read(ca.CertificatePath()); !errors.Is(err, fs.ErrNotExist) {
		old, _ := pki.ParseCertificates(data)
		if current, _ := pki.ParseCertificates(bundle); !kubeadm.Overlap(old, current) {
			return fmt.Errorf("%s is not a CA of cluster %q, so this looks like another cluster's folder; if it is not, move the file away", path, s.Cluster)
		}
	}
	return s.plan(path, publicMode, bundle)
}

func (s *folderSigning) planEtcdCRL(ctx context.Context) error {
	crl, err := s.api.GetCRL(ctx, s.Cluster, kubeadm.EtcdCA)
	if err != nil {
		return err
	}
	return s.plan(s.folder.Path(kubeadm.EtcdRevocationList), publicMode, crl)
}

func (s *folderSigning) planServiceAccount(ctx context.Context) error {
	public, err := s.api.GetServiceAccountPublicKeys(ctx, s.Cluster)
	if err != nil {
		return err
	}
	path := s.folder.Path(kubeadm.ServiceAccountKey)
	if data, err := s.folder.Read(kubeadm.ServiceAccountKey); !errors.Is(err, fs.ErrNotExist) {
		old, _ := hashAnyKey(data)
		if current, _ := pki.ParsePublicKeys(public); !slices.ContainsFunc(current, func(key crypto.PublicKey) bool { return pki.HashKey(key).String() == old }) {
			return fmt.Errorf("%s is not a key of cluster %q, and would be lost; move it away", path, s.Cluster)
		}
	}
	key, err := s.api.GetServiceAccountKey(ctx, s.Cluster)
	if client.Code(err) == string(problem.Forbidden) {
		s.note("Warning: this credential may not read sa.key, which the API server needs. Fetch it with: caserver service-account key -c %s --out %s", s.Cluster, path)
	} else if err != nil {
		return err
	} else if err := s.plan(path, privateMode, key); err != nil {
		return err
	}
	return s.plan(s.folder.Path(kubeadm.ServiceAccountPublicKeys), publicMode, public)
}
