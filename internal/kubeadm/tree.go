package kubeadm

import (
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"caserver/internal/pki"
	"caserver/openapi"
)

// StandardDir is where kubeadm keeps a node's tree.
const StandardDir = "/etc/kubernetes"

// maxFileBytes is far above any key, bundle, kubeconfig or manifest.
const maxFileBytes = 1 << 20

// A Folder locates the files of a tree, whether its root or only its pki folder was named.
type Folder struct {
	// Dir is the name that was given.
	Dir string
	// root is empty for a pki folder that stands alone.
	root, pki string
}

// OpenFolder accepts a tree's root or its pki folder.
func OpenFolder(dir string) (Folder, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return Folder{}, fmt.Errorf("%w; name a folder such as %s", err, StandardDir)
	}
	if slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == "pki" || strings.Contains(e.Name(), ".conf") }) {
		return Folder{dir, dir, filepath.Join(dir, "pki")}, nil
	}
	if absolute, err := filepath.Abs(dir); err == nil && filepath.Base(absolute) == "pki" {
		return Folder{dir, filepath.Join(dir, ".."), dir}, nil
	}
	return Folder{dir, "", dir}, nil
}

// Path locates a file of the layout. It is empty for a file outside a pki folder that stands alone.
func (f Folder) Path(path string) string {
	if inner, found := strings.CutPrefix(path, "pki/"); found {
		return filepath.Join(f.pki, inner)
	}
	if f.root == "" {
		return ""
	}
	return filepath.Join(f.root, path)
}

// Read returns a file of the layout, or an error that wraps fs.ErrNotExist.
func (f Folder) Read(path string) ([]byte, error) { return readFile(f.Path(path), maxFileBytes) }

func (f Folder) has(path string) bool {
	_, err := os.Lstat(f.Path(path))
	return !errors.Is(err, fs.ErrNotExist)
}

func readFile(path string, limit int64) ([]byte, error) {
	// Opening a pipe would block.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, limit+1))
	if int64(len(data)) > limit {
		return nil, fmt.Errorf("it is larger than %d MiB", limit>>20)
	}
	return data, err
}

// locate maps a path that a kubeconfig or manifest names to this machine. A tree may be a copy from another node,
// so a path outside it is followed only where the tree is a machine's own /etc/kubernetes.
func (f Folder) locate(path string) (located string, ok bool) {
	root, _ := filepath.Abs(f.root)
	if inner, found := strings.CutPrefix(path, StandardDir+"/"); found || !filepath.IsAbs(path) {
		return f.Path(inner), true
	}
	return path, root == StandardDir || strings.HasPrefix(path, root+"/")
}

// A Tree is what could be read of one node's files. What could not is among its findings.
type Tree struct {
	Folder
	// cas is by the CA's name, and leaves by profile. Each has an entry for every file that exists.
	cas, leaves       map[string]*credential
	serviceAccountKey crypto.Signer
	publicKeys        []crypto.PublicKey
	apiServer, etcd   flags
	findings          []Finding
}

// A credential is a certificate and its key. Either is nil if it is absent or unreadable.
type credential struct {
	path, keyPath string
	chain         []*x509.Certificate
	key           crypto.Signer
	// config and trusts are set for a kubeconfig.
	config *Kubeconfig
	trusts []*x509.Certificate
}

// certificate returns nil if there is none, also for a nil credential.
func (c *credential) certificate() *x509.Certificate {
	if c == nil || len(c.chain) == 0 {
		return nil
	}
	return c.chain[0]
}

// ReadTree reads a node's /etc/kubernetes, a copy of it, or its pki folder. It fails only if dir is none of those.
func ReadTree(dir string) (*Tree, error) {
	folder, err := OpenFolder(dir)
	if err != nil {
		return nil, err
	}
	t := &Tree{Folder: folder, cas: map[string]*credential{}, leaves: map[string]*credential{}}
	for _, ca := range CAs {
		if t.has(ca.CertificatePath()) {
			t.cas[ca.Name] = t.readPair(ca.CertificatePath(), ca.KeyPath(), t.has(ca.KeyPath()))
		}
	}
	for _, leaf := range Leaves {
		switch {
		case !t.has(leaf.CertificatePath()) && !t.has(leaf.KeyPath()):
		case leaf.IsKubeconfig():
			t.leaves[leaf.Profile] = t.readKubeconfig(t.Path(leaf.Path))
		default:
			t.leaves[leaf.Profile] = t.readPair(leaf.CertificatePath(), leaf.KeyPath(), true)
		}
	}
	if len(t.cas)+len(t.leaves) == 0 {
		return nil, fmt.Errorf("%s holds none of kubeadm's files; name a folder such as %s, or its pki folder", dir, StandardDir)
	}
	t.apiServer, t.etcd = t.readManifest("kube-apiserver"), t.readManifest("etcd")
	if t.Has(openapi.ControlPlane) {
		t.serviceAccountKey = t.readKey(t.Path(ServiceAccountKey))
		t.publicKeys = load(t, t.Path(ServiceAccountPublicKeys), pki.ParsePublicKeys)
	}
	return t, nil
}

// load parses a file that must exist, and records why it cannot.
func load[T any](t *Tree, path string, parse func([]byte) (T, error)) (value T) {
	data, err := readFile(path, maxFileBytes)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		t.add(fault(Missing, path, "the file is missing"))
	case errors.Is(err, fs.ErrPermission):
		t.add(fault(Unreadable, path, "permission denied; run this as root"))
	case err != nil:
		t.add(fault(Unreadable, path, "%v", err))
	default:
		value = parseAt(t, path, "", data, parse)
	}
	return value
}

func parseAt[T any](t *Tree, path, part string, data []byte, parse func([]byte) (T, error)) T {
	value, err := parse(data)
	if err != nil {
		t.add(fault(Unreadable, path, "%s%v", part, err))
	}
	return value
}

func (t *Tree) add(findings ...Finding) { t.findings = append(t.findings, findings...) }

func (t *Tree) readPair(certificate, key string, withKey bool) *credential {
	c := &credential{path: t.Path(certificate), keyPath: t.Path(key)}
	c.chain = load(t, c.path, pki.ParseCertificates)
	if withKey {
		c.key = t.readKey(c.keyPath)
	}
	return c
}

func (t *Tree) readKey(path string) crypto.Signer {
	t.checkMode(path)
	return load(t, path, pki.ParsePrivateKey)
}

func (t *Tree) checkMode(path string) {
	if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && info.Mode().Perm()&0o006 != 0 {
		t.add(warning(KeyExposed, path, "it holds a private key, and its mode %04o lets in every user; make it 0600", info.Mode().Perm()))
	}
}

func (t *Tree) readKubeconfig(path string) *credential {
	c := &credential{path: path, keyPath: path, config: load(t, path, ParseKubeconfig)}
	if c.config == nil {
		return c
	}
	if len(c.config.Key) > 0 {
		t.checkMode(path)
	}
	c.trusts = part(t, path, "CA", c.config.CA, c.config.CAFile, pki.ParseCertificates)
	c.chain = part(t, path, "client certificate", c.config.Certificate, c.config.CertificateFile, pki.ParseCertificates)
	c.key = part(t, path, "client key", c.config.Key, c.config.KeyFile, pki.ParsePrivateKey)
	return c
}

// part reads what a kubeconfig embeds or names.
func part[T any](t *Tree, path, name string, embedded []byte, file string, parse func([]byte) (T, error)) (none T) {
	located, reachable := t.locate(file)
	switch {
	case len(embedded) > 0:
		return parseAt(t, path, "its "+name+": ", embedded, parse)
	case file == "":
		t.add(fault(Missing, path, "it has no %s", name))
	case reachable:
		return load(t, located, parse)
	default:
		t.add(warning(Unchecked, path, "it uses %s, which is outside this copy of the tree; run the check on the node", file))
	}
	return none
}

// Has reports whether the tree's files show the role. The API server's etcd client and admin.conf show none,
// since people keep copies of them on other nodes.
func (t *Tree) Has(role string) bool {
	holds := func(profiles ...string) bool {
		return slices.ContainsFunc(profiles, func(profile string) bool { return t.leaves[profile] != nil })
	}
	switch role {
	case openapi.ControlPlane:
		return t.apiServer != nil || holds("apiserver", "apiserver-kubelet-client", "front-proxy-client", "controller-manager", "scheduler")
	case openapi.Etcd:
		return t.etcd != nil || holds("etcd-server", "etcd-peer")
	}
	return role == openapi.Worker && holds("kubelet") && !t.Has(openapi.ControlPlane)
}

// Roles lists the roles that the tree's files show.
func (t *Tree) Roles() []string {
	return slices.DeleteFunc([]string{openapi.ControlPlane, openapi.Etcd, openapi.Worker}, func(role string) bool { return !t.Has(role) })
}

// Certificates counts the leaf certificates that were read.
func (t *Tree) Certificates() (n int) {
	for _, c := range t.leaves {
		if c.certificate() != nil {
			n++
		}
	}
	return n
}
