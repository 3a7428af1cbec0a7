package registry

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
	"caserver/internal/problem"
	"caserver/internal/signer"
	"caserver/internal/store"
)

// maxImportedNodes is twice the largest cluster that Kubernetes supports.
const maxImportedNodes = 10_000

// A ClusterImport is a running kubeadm cluster.
type ClusterImport struct {
	Cluster policy.ClusterSpec
	// CAs has the PEM of each of kubeadm's, by name.
	CAs               map[string]KeyPair
	ServiceAccountKey string
	Nodes             []ImportedNode
	// NodesComplete says that the cluster has no other node.
	NodesComplete bool
}

// A KeyPair is a CA's certificate, followed by any above it, and its key.
type KeyPair struct{ Certificate, Key string }

// An ImportedNode has the PEM of the node's present certificates, by profile.
type ImportedNode struct {
	Name string
	policy.NodeSpec
	Certificates map[string]string
}

// An ImportResult counts the nodes that were given, and the certificates that were new.
type ImportResult struct {
	Cluster             *ca.Cluster
	Nodes, Certificates int
	Warnings            []string
}

// ImportCluster adopts a running kubeadm cluster, wholly or not at all.
func (r *Registry) ImportCluster(ctx context.Context, by ca.Actor, name string, in ClusterImport) (result *ImportResult, err error) {
	if name == ca.SystemCluster {
		return nil, errSystem
	}
	wanted, err := policy.NewCluster(name, in.Cluster)
	if err != nil {
		return nil, err
	}
	wanted.NodesUnconfirmed = !in.NodesComplete
	given, err := r.readCAs(wanted, in)
	if err != nil {
		return nil, err
	}
	cas, err := r.newCAs(wanted, given)
	if err != nil {
		return nil, err
	}
	err = r.Store.ChangeService(ctx, by, func(tx *store.Tx) error {
		if _, err := tx.Cluster(ctx, name); err == nil {
			return problem.New(problem.Conflict, "cluster %q exists, and an import never replaces a key. Add its nodes with: caserver cluster import-nodes %s", name, name)
		} else if problem.CodeOf(err) != problem.NotFound {
			return err
		}
		c, err := r.create(ctx, tx, wanted, cas)
		if err != nil {
			return err
		}
		result, err = adopt(ctx, tx, c, in.Nodes)
		return err
	})
	return result, err
}

func (r *Registry) readCAs(c *ca.Cluster, in ClusterImport) (map[string]signer.Material, error) {
	if c.Kind != ca.KindKubernetes || !slices.Equal(slices.Sorted(maps.Keys(in.CAs)), slices.Sorted(slices.Values(ca.KubeadmCAs))) {
		return nil, problem.New(problem.Invalid, "an import is of a Kubernetes cluster with exactly the CAs %s. For anything else, create the cluster and import each CA.", problem.List(ca.KubeadmCAs))
	}
	key, err := signer.ImportServiceAccountKey(in.ServiceAccountKey)
	if err != nil {
		return nil, problem.New(problem.CAInvalid, "service-account %v", err)
	}
	given := map[string]signer.Material{ca.ServiceAccount: {Key: key}}
	for _, name := range ca.KubeadmCAs {
		material, err := signer.ImportCA(in.CAs[name].Certificate, in.CAs[name].Key, r.Store.Now())
		if err != nil {
			return nil, problem.New(problem.CAInvalid, "CA %q: %v", name, err)
		}
		for other, earlier := range given {
			if pki.SameKey(earlier.Key.Public(), material.Key.Public()) {
				return nil, problem.New(problem.CAInvalid, "%q and %q have the same key, so neither could be trusted without the other. Give each its own first.", other, name)
			}
		}
		given[name] = material
	}
	return given, nil
}

// ImportNodes adds nodes to an imported cluster, and confirms that the registry now knows them all.
func (r *Registry) ImportNodes(ctx context.Context, by ca.Actor, name string, nodes []ImportedNode) (result *ImportResult, err error) {
	if name == ca.SystemCluster {
		return nil, errSystem
	}
	err = r.Store.Change(ctx, by, name, func(tx *store.Tx, c *ca.Cluster) error {
		confirmed := *c
		confirmed.NodesUnconfirmed = false
		if err := tx.UpdateCluster(ctx, confirmed.ClusterSettings); err != nil {
			return err
		}
		result, err = adopt(ctx, tx, &confirmed, nodes)
		return err
	})
	return result, err
}

func adopt(ctx context.Context, tx *store.Tx, c *ca.Cluster, nodes []ImportedNode) (*ImportResult, error) {
	if len(nodes) > maxImportedNodes {
		return nil, problem.New(problem.Invalid, "one call imports %d nodes at most; split the list", maxImportedNodes)
	}
	result := &ImportResult{Cluster: c}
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
func adoptCertificate(ctx context.Context, tx *store.Tx, c *ca.Certificate, result *ImportResult) error {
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
func adoptNode(ctx context.Context, tx *store.Tx, c *ca.Cluster, in ImportedNode) (*ca.Node, error) {
	name, err := policy.ParseNodeName(in.Name)
	if err != nil {
		return nil, err
	}
	n := &ca.Node{Renewal: ca.RenewalAuto}
	if old, err := tx.Node(ctx, c, name); err != nil {
		return nil, err
	} else if old != nil {
		*n = *old
	}
	n.Imported = true
	wanted, err := policy.NewNode(name, policy.NodeSpec{
		Roles: slices.Concat(n.Roles, in.Roles), DNSNames: slices.Concat(n.DNSNames, in.DNSNames), IPs: slices.Concat(pki.Texts(n.IPs), in.IPs),
	})
	if err != nil {
		return nil, err
	}
	earlierNames := n.DNSNames
	n.Name, n.Roles, n.DNSNames, n.IPs = wanted.Name, wanted.Roles, wanted.DNSNames, wanted.IPs
	return n, saveNode(ctx, tx, c, n, earlierNames)
}

func importedCertificate(c *ca.Cluster, n *ca.Node, profile, text string) (*ca.Certificate, error) {
	refuse := func(why any) error {
		return problem.New(problem.Invalid, "node %q's certificate for profile %.60q cannot be imported: %v", n.Name, profile, why)
	}
	p, err := c.Profile(profile)
	if err != nil {
		return nil, refuse(err)
	}
	if !p.Serves(n) || n.Revoked {
		return nil, refuse("the node lacks that profile's role, or was revoked")
	}
	chain, err := pki.ParseCertificates([]byte(text))
	if err != nil {
		return nil, refuse(err)
	}
	authority, err := c.CA(p.CA)
	if err != nil {
		return nil, err
	}
	leaf, trusted := chain[0], authority.Trusted()
	i := slices.IndexFunc(trusted, func(g *ca.Generation) bool { return pki.SignedBy(leaf, g.Chain[0]) })
	if i < 0 || leaf.IsCA || leaf.SerialNumber.Sign() <= 0 || len(leaf.SerialNumber.Bytes()) > 21 {
		return nil, refuse("it is not a leaf that CA " + p.CA + " signed; leave it out")
	}
	return &ca.Certificate{
		Serial: pki.SerialOf(leaf.SerialNumber), Cluster: c.Name, GenerationID: trusted[i].ID, NodeID: n.ID, CA: p.CA, Profile: p.Name, Holder: n.Name,
		KeyHash: pki.HashKey(leaf.PublicKey), Names: policy.SearchNames(leaf.Subject.CommonName, policy.NamesOf(leaf).All()),
		NotBefore: leaf.NotBefore, NotAfter: leaf.NotAfter, DER: leaf.Raw,
	}, nil
}
