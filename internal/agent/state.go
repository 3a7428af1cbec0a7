package agent

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"caserver/internal/pki"
)

const defaultAPIPort = 6443

// state is what the files and the processes cannot tell a later run. It holds no secret.
type state struct {
	URL     string `json:"url"`
	Cluster string `json:"cluster"`
	Node    string `json:"node"`
	APIPort int    `json:"api_port"`
	// FirstTrust identifies the --trust or --trust-sha256 that was last taken. An old value left in a unit
	// file must not bring back a CA that the service has since dropped.
	FirstTrust string `json:"first_trust,omitempty"`
	// Owned is set once the tree is known to belong to the cluster.
	Owned bool `json:"owned,omitempty"`

	// Joined is set once kubeadm has set the node up, and Reset once kubeadm reset has undone that.
	Joined bool `json:"joined,omitempty"`
	Reset  bool `json:"reset,omitempty"`
	// Detached is set while kubeadm may make the node part of any cluster, so that Owned must be proved again.
	Detached bool `json:"detached,omitempty"`

	// Kept lists the profiles that the agent renews.
	Kept   []string         `json:"kept"`
	Issued map[string]issue `json:"issued"`
	// Files are those that hold the profiles' credentials, by path. It is nil in a folder of a release that kept no such record.
	Files map[string]ownedFile `json:"files"`
	// Withdrawn lists the profiles whose files were deleted, until the node has them again.
	Withdrawn []string `json:"withdrawn,omitempty"`
	// Servers holds the address that the agent chose for each kubeconfig. Any other is the user's, and stays.
	Servers  map[string]string  `json:"servers"`
	CRLs     map[string]string  `json:"crl_versions"`
	Services map[string]*record `json:"services"`
	// Leases are those that the node holds or has claimed.
	Leases []string `json:"leases,omitempty"`

	file file
}

// An issue is the latest certificate that the agent obtained for a profile.
type issue struct {
	Serial string `json:"serial"`
	// Terms is a digest of the profile as it was assigned, and CA the fingerprint of the active generation.
	Terms string    `json:"terms"`
	CA    string    `json:"ca"`
	At    time.Time `json:"at"`
}

func loadState(path string) (*state, error) {
	s := &state{file: file{path: path, private: true}}
	data, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if err == nil && json.Unmarshal(data, s) != nil {
		return nil, fmt.Errorf("%s is damaged. Delete it, run the agent with its full flags, and restart the node's services once", path)
	}
	s.Issued, s.Servers, s.CRLs, s.Services = orEmpty(s.Issued), orEmpty(s.Servers), orEmpty(s.CRLs), orEmpty(s.Services)
	return s, nil
}

func orEmpty[V any](m map[string]V) map[string]V {
	if m == nil {
		return map[string]V{}
	}
	return m
}

// adopt takes the settings that a run gives, and refuses those that would turn the folder into another node's.
func (s *state) adopt(options Options) error {
	node := options.Node
	if node != "" {
		var err error
		if node, err = pki.ParseDNSName(node); err != nil {
			return fmt.Errorf("--node: %w", err)
		}
	}
	if s.Owned && (cmp.Or(node, s.Node) != s.Node || !sameLabel(cmp.Or(options.Cluster, s.Cluster), s.Cluster)) {
		return fmt.Errorf("%s belongs to node %q of cluster %q. Check --dir, --cluster and --node, or delete %s to start afresh",
			options.Dir, s.Node, s.Cluster, filepath.Dir(s.file.path))
	}
	s.URL, s.Cluster, s.Node = cmp.Or(options.URL, s.URL), cmp.Or(options.Cluster, s.Cluster), cmp.Or(node, s.Node)
	s.APIPort = cmp.Or(options.APIPort, s.APIPort, defaultAPIPort)
	return nil
}

func (s *state) save() error {
	data, err := json.MarshalIndent(s, "", "  ")
	if err != nil {
		return err
	}
	return s.file.keep(append(data, '\n'))
}
