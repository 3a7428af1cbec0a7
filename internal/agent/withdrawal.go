package agent

import (
	"context"
	"crypto/x509"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"caserver/client"
	"caserver/internal/kubeadm"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/openapi"
)

// withdraw deletes the credentials that the node's record no longer grants. It goes by the assignment and never by
// the plan, which also leaves profiles out for a layout, a config file or a stage of kubeadm.
func (w *writer) withdraw(ctx context.Context) error {
	paths := map[string][]string{}
	for _, path := range slices.Sorted(maps.Keys(w.state.Files)) {
		if profile := w.state.Files[path].Profile; !w.isAssigned(profile) {
			paths[profile] = append(paths[profile], path)
		}
	}
	for _, profile := range slices.Sorted(maps.Keys(paths)) {
		step := "profile " + profile + " is not assigned, and its files are still there"
		if w.backingOff(step) {
			continue
		}
		withdrawn, err := w.isWithdrawn(ctx, profile)
		if withdrawn {
			err = w.deleteFiles(profile, paths[profile])
		}
		w.succeeded(step, err)
	}
	return w.state.save()
}

func (p *plan) isAssigned(profile string) bool {
	if profile == accountKeysOwner {
		return p.assignment.ServiceAccount != nil
	}
	return slices.ContainsFunc(p.assignment.Profiles, func(a openapi.AssignedProfile) bool { return a.Name == profile })
}

// isWithdrawn tells why a profile is not in the assignment, which also omits those whose CA waits for its outside root.
func (w *writer) isWithdrawn(ctx context.Context, profile string) (bool, error) {
	isKubernetes := w.assignment.Endpoint != ""
	if profile == accountKeysOwner || isKubernetes && profile == kubeSignerLeaf.Profile {
		return !w.hasRole(openapi.ControlPlane), nil
	}
	if i := slices.IndexFunc(kubeadm.Leaves, func(l kubeadm.Leaf) bool { return l.Profile == profile }); isKubernetes && i >= 0 {
		return !slices.ContainsFunc(kubeadm.Leaves[i].Roles, w.hasRole), nil
	}

	// A node may not read the roles of any other profile, so it asks whether it would get a certificate.
	key, err := pki.GenerateKey(pki.KeyTypeP256)
	if err != nil {
		return false, err
	}
	csr, err := pki.NewCSR(key, &x509.CertificateRequest{})
	if err != nil {
		return false, err
	}
	_, err = w.agent.link.Sign(ctx, w.state.Cluster, profile, openapi.SignRequest{CSR: string(csr), Node: w.state.Node, DryRun: true})
	switch problem.Code(client.Code(err)) {
	case problem.RoleNotAllowed, problem.NotFound, problem.Forbidden:
		return true, nil
	case problem.RenewalBlocked:
		// This refusal comes before the roles are looked at. Removing a role revokes its certificates.
		if slices.Contains(w.assignment.Revoked, w.state.Issued[profile].Serial) {
			return true, nil
		}
	}
	return false, fromService(err)
}

// deleteFiles drops a file from the record only once it is gone, so the next pass finishes one that was killed.
func (w *writer) deleteFiles(profile string, paths []string) error {
	if !slices.Contains(w.state.Withdrawn, profile) && profile != accountKeysOwner {
		w.state.Withdrawn = append(w.state.Withdrawn, profile)
	}
	if err := w.state.save(); err != nil {
		return err
	}
	err := w.agent.nextKey(profile).discard()
	if profile == kubeSignerLeaf.Profile {
		err = errors.Join(err, file{path: w.agent.home(signerTokenFile)}.remove())
	}
	if err != nil {
		return err
	}
	var swaps []string
	for _, path := range paths {
		// Something unreadable may still be the agent's key, so it stays in the record.
		if _, readErr := os.ReadFile(path); readErr != nil && !errors.Is(readErr, fs.ErrNotExist) {
			err = errors.Join(err, readErr)
			continue
		}
		switch id := contentID(path); {
		case id != "" && !slices.Contains(w.state.Files[path].IDs, id):
			w.agent.log.Warn("not deleted: something else has replaced the agent's file", "profile", profile, "path", path)
		case id != "":
			removeErr := file{path: path}.remove()
			if err = errors.Join(err, removeErr); removeErr == nil {
				w.agent.log.Info("deleted: the node no longer has the profile", "profile", profile, "path", path)
			}
		}
		removeLeftovers(path)
		swaps = append(swaps, pair{key: file{path: path}}.swapPath())
	}
	// These go last, since the files of a swap that was cut short are links into them.
	for _, swap := range swaps {
		if _, statErr := os.Lstat(swap); statErr == nil && err == nil {
			err = errors.Join(os.RemoveAll(swap), syncDir(filepath.Dir(swap)))
		}
	}
	if err == nil {
		maps.DeleteFunc(w.state.Files, func(_ string, f ownedFile) bool { return f.Profile == profile })
		delete(w.state.Servers, profile)
	}
	return err
}

// wasHeld reports whether the agent has ever kept a profile on this node.
func (s *state) wasHeld(profile string) bool {
	_, issued := s.Issued[profile]
	hasFiles := slices.ContainsFunc(slices.Collect(maps.Values(s.Files)), func(f ownedFile) bool { return f.Profile == profile })
	return issued || hasFiles || slices.Contains(s.Withdrawn, profile)
}
