package registry

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"

	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
	"caserver/openapi"
)

// mostImported is twice the largest cluster that Kubernetes supports.
const mostImported = 10_000

// ImportCluster adopts a running kubeadm cluster, wholly or not at all.
func (r *Registry) ImportCluster(ctx context.Context, by store.Actor, name string, in openapi.ClusterImport) (result *openapi.ImportResult, err error) {
	if name == policy.SystemCluster {
		return nil, errSystem
	}
	wanted, err := policy.NewCluster(name, in.Cluster)
	if err != nil {
		return nil, err
	}
	wanted.NodesUnconfirmed = !in.NodesComplete
	given, err := r.readAuthorities(wanted, in)
	if err != nil {
		return nil, err
	}
	authorities, err := generateKeys(wanted, given)
	if err != nil {
		return nil, err
	}
	err = r.Store.ChangeService(ctx, by, func(tx *store.Tx) error {
		if _, err := tx.Cluster(ctx, name); err == nil {
			return problem.New(problem.Conflict, "cluster %q exists, and an import never replaces a key. Add its nodes with: caserver cluster import-nodes %s", name, name)
		} else if problem.CodeOf(err) != problem.NotFound {
			return err
		}
		c, err := r.create(ctx, tx, wanted, authorities)
		if err != nil {
			return err
		}
		result, err = adopt(ctx, tx, c, in.Nodes)
		return err
	})
	return result, err
}

func (r *Registry) readAuthorities(c policy.Cluster, in openapi.ClusterImport) (map[string]signer.Authority, error) {
	if c.Kind != openapi.ClusterKindKubernetes || !slices.Equal(slices.Sorted(maps.Keys(in.CAs)), slices.Sorted(slices.Values(policy.KubeadmCAs))) {
		return nil, problem.New(problem.Invalid, "an import is of a Kubernetes cluster with exactly the CAs %s. For anything else, create the cluster and import each CA.", policy.Summary(policy.KubeadmCAs))
	}
	key, err := signer.ImportServiceAccountKey(in.ServiceAccountKey)
	if err != nil {
		return nil, problem.New(problem.CAInvalid, "service-account %v", err)
	}
	given := map[string]signer.Authority{policy.ServiceAccount: {Key: key}}
	for _, name := range policy.KubeadmCAs {
		authority, err := signer.ImportAuthority(in.CAs[name], r.Store.Now())
		if err != nil {
			return nil, problem.New(problem.CAInvalid, "CA %q: %v", name, err)
		}
		for other, earlier := range given {
			if pki.SameKey(earlier.Key.Public(), authority.Key.Public()) {
				return nil, problem.New(problem.CAInvalid, "%q and %q have the same key, so neither could be trusted without the other. Give each its own first.", other, name)
			}
		}
		given[name] = authority
	}
	return given, nil
}

// ImportNodes adds nodes to an imported cluster, and confirms that the registry now knows them all.
func (r *Registry) ImportNodes(ctx context.Context, by store.Actor, name string, in openapi.NodeImport) (result *openapi.ImportResult, err error) {
	if name == policy.SystemCluster {
		return nil, errSystem
	}
	err = r.Store.Change(ctx, by, name, func(tx *store.Tx, c *store.Cluster) error {
		confirmed := *c
		confirmed.NodesUnconfirmed = false
		if err := tx.UpdateCluster(ctx, confirmed.Cluster); err != nil {
			return err
		}
		result, err = adopt(ctx, tx, &confirmed, in.Nodes)
		return err
	})
	return result, err
}

func adopt(ctx context.Context, tx *store.Tx, c *store.Cluster, nodes []openapi.ImportedNode) (*openapi.ImportResult, error) {
	if len(nodes) > mostImported {
		return nil, problem.New(problem.Invalid, "one call imports %d nodes at most; split the list", mostImported)
	}
	result := &openapi.ImportResult{Cluster: describeCluster(c)}
	seen := map[string]bool{}
	for _, in := range nodes {
		n, err := adoptNode(ctx, tx, c, in)
		if problem.IsRefusal(err) {
			return nil, problem.New(problem.CodeOf(err), "node %.80q: %v", in.Name, err)
		} else if err != nil {
			return nil, err
		}
		seen[n.Name] = true
		for _, profile := range slices.Sorted(maps.Keys(in.Certificates)) {
			certificate, err := importedCertificate(c, n, profile, in.Certificates[profile])
			if err != nil {
				return nil, err
			}
			if err := adoptCertificate(ctx, tx, certificate, result); err != nil {
				return nil, err
			}
		}
	}
	result.Nodes = len(seen)
	tx.Record("cluster.import", c.Name, "%d nodes, %d certificates, node list complete: %t", result.Nodes, result.Certificates, !c.NodesUnconfirmed)
	return result, nil
}

// adoptCertificate only warns of a serial that is taken, since hand-made CAs each count from 1 and must still be adopted.
func adoptCertificate(ctx context.Context, tx *store.Tx, c *store.Certificate, result *openapi.ImportResult) error {
	added, err := tx.ImportCertificate(ctx, c)
	if added {
		result.Certificates++
	}
	if added || err != nil {
		return err
	}
	known, err := tx.Certificate(ctx, c.Serial)
	if err == nil && (known == nil || known.Cluster != c.Cluster || known.Holder != c.Holder || !bytes.Equal(known.DER, c.DER)) {
		result.Warnings = append(result.Warnings, fmt.Sprintf(
			"Node %q's %s certificate is left out, since serial %s is already on record for another. It cannot alert or be revoked, so renew it soon.", c.Holder, c.Profile, c.Serial))
	}
	return err
}

// adoptNode adds to what a node already has, since its pki folder and Kubernetes each know a part.
func adoptNode(ctx context.Context, tx *store.Tx, c *store.Cluster, in openapi.ImportedNode) (*store.Node, error) {
	name, err := policy.ParseNodeName(in.Name)
	if err != nil {
		return nil, err
	}
	n := &store.Node{Renewal: openapi.RenewalAuto}
	if old, err := tx.Node(ctx, c, name); err != nil {
		return nil, err
	} else if old != nil {
		*n = *old
	}
	n.Imported = true
	n.Node, err = policy.NewNode(name, openapi.NodeSpec{
		Roles: slices.Concat(n.Roles, in.Roles), DNSNames: slices.Concat(n.DNSNames, in.DNSNames), IPs: slices.Concat(policy.Texts(n.IPs), in.IPs),
	})
	if err != nil {
		return nil, err
	}
	return n, tx.SaveNode(ctx, c, n)
}

func importedCertificate(c *store.Cluster, n *store.Node, profile, text string) (*store.Certificate, error) {
	refuse := func(why any) error {
		return problem.New(problem.Invalid, "node %q's certificate for profile %.60q cannot be imported: %v", n.Name, profile, why)
	}
	p, err := c.Profile(profile)
	if err != nil {
		return nil, refuse(err)
	}
	if !p.Serves(&n.Node) || n.CutOff {
		return nil, refuse("the node lacks that profile's role, or was cut off")
	}
	chain, err := pki.ParseCertificates([]byte(text))
	if err != nil {
		return nil, refuse(err)
	}
	ca, err := c.CA(p.CA)
	if err != nil {
		return nil, err
	}
	leaf, trusted := chain[0], ca.Trusted()
	i := slices.IndexFunc(trusted, func(g *store.Generation) bool { return pki.SignedBy(leaf, g.Chain[0]) })
	if i < 0 || leaf.IsCA || leaf.SerialNumber.Sign() <= 0 || len(leaf.SerialNumber.Bytes()) > 21 {
		return nil, refuse("it is not a leaf that CA " + p.CA + " signed; leave it out")
	}
	return &store.Certificate{
		Serial: pki.SerialOf(leaf.SerialNumber), Cluster: c.Name, GenerationID: trusted[i].ID, NodeID: n.ID, CA: p.CA, Profile: p.Name, Holder: n.Name,
		KeyHash: pki.HashKey(leaf.PublicKey), Names: policy.SearchNames(leaf.Subject.CommonName, policy.NamesOf(leaf).All()),
		NotBefore: leaf.NotBefore, NotAfter: leaf.NotAfter, DER: leaf.Raw,
	}, nil
}
