package agent

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"strings"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/internal/problem"
	"caserver/openapi"
)

const identityProfile = "node"

// A link is the client for the service, with the identity and trust that it was built from.
type link struct {
	*client.Client
	identity *credential
	trust    []byte
	// firstTrust is what the flags gave, until the service has confirmed it and it is on disk.
	firstTrust []byte
}

func (l *link) close() {
	if l.Client != nil {
		l.Close()
	}
}

func identityIn(dir string) pair {
	return newPair(homePath(dir, "node.crt"), homePath(dir, "node.key"), nil)
}

func (a *Agent) identityFiles() pair { return identityIn(a.options.Dir) }

func (a *Agent) trustFile() file { return file{path: a.home("trust.pem")} }

func (a *Agent) firstTrustID() string {
	if len(a.options.Trust) == 0 && a.options.TrustSHA256 == "" {
		return a.state.FirstTrust
	}
	return pki.Fingerprint(append([]byte(a.options.TrustSHA256), a.options.Trust...))
}

// serviceTrust returns the CAs that verify the service as PEM, or nil for the system's.
func (a *Agent) serviceTrust(ctx context.Context) ([]byte, error) {
	kept := a.trustFile().read()
	if len(kept) > 0 && a.firstTrustID() == a.state.FirstTrust {
		return kept, nil
	}
	if a.link.firstTrust == nil {
		a.link.firstTrust = a.options.Trust
	}
	if a.link.firstTrust == nil && a.options.TrustSHA256 != "" {
		var err error
		if a.link.firstTrust, err = client.FetchTrust(ctx, a.state.URL, a.options.TrustSHA256); err != nil && len(kept) == 0 {
			return nil, fmt.Errorf("--trust-sha256: %w", fromService(err))
		}
	}
	var certificates []*x509.Certificate
	for _, data := range [][]byte{a.link.firstTrust, kept} {
		more, _ := pki.ParseCertificates(data)
		certificates = appendCertificates(certificates, more...)
	}
	return pki.EncodeChain(certificates), nil
}

func (a *Agent) dial(trust []byte, token string, identity *credential) (*client.Client, error) {
	config := client.Config{URL: a.state.URL, Token: token}
	if identity != nil {
		config.Certificate = identity.tls()
	}
	if len(trust) > 0 {
		var err error
		if config.Trust, err = pki.ParsePool(trust); err != nil {
			return nil, fmt.Errorf("%s: %w. Delete it, and give --trust or --trust-sha256", a.trustFile().path, err)
		}
	}
	return client.New(config)
}

// connect makes a new client whenever the identity or the trust on disk has changed, since an open connection would hide that.
func (a *Agent) connect(ctx context.Context) error {
	if a.state.URL == "" {
		return errors.New("no service is named; give --url or set CASERVER_URL")
	}
	trust, err := a.serviceTrust(ctx)
	if err != nil {
		return err
	}
	identity := a.identityFiles().load()
	sameIdentity := identity != nil && identity.equal(a.link.identity)
	if a.link.Client != nil && sameIdentity && bytes.Equal(trust, a.link.trust) {
		return nil
	}
	c, err := a.dial(trust, "", identity)
	if err != nil {
		return err
	}
	a.link.close()
	a.link.Client, a.link.identity, a.link.trust = c, identity, trust
	return nil
}

// fetchAssignment reports whether the assignment changed. It enrols the node if its identity is missing or refused.
func (a *Agent) fetchAssignment(ctx context.Context) (changed bool, err error) {
	if err := a.connect(ctx); err != nil {
		return false, err
	}
	reason := "it has no identity in " + a.home()
	if a.link.identity != nil {
		changed, err = a.poll(ctx)
		// The service throttles only credentials that it refuses, so being throttled counts as a refusal.
		if code := problem.Code(client.Code(err)); code != problem.Unauthenticated && code != problem.RateLimited {
			return changed, err
		}
		reason = fmt.Sprintf("the service no longer accepts its identity (%v)", err)
	}
	if a.options.Token == "" {
		return false, fmt.Errorf("the node must enrol: %s. Make a token with 'caserver token create enroll --cluster %s --node %s', and run the agent with it in CASERVER_TOKEN",
			reason, cmp.Or(a.state.Cluster, "CLUSTER"), cmp.Or(a.state.Node, "NODE"))
	}
	if err := a.enrol(ctx); err != nil {
		return false, fmt.Errorf("enrolling, since %s: %w", reason, explainTLS(err))
	}
	if err := a.connect(ctx); err != nil {
		return false, err
	}
	return a.poll(ctx)
}

func (a *Agent) poll(ctx context.Context) (changed bool, err error) {
	if a.state.Cluster == "" || a.state.Node == "" {
		if _, err := a.learnNames(ctx, a.link.Client); err != nil {
			return false, explainTLS(err)
		}
	}
	assignment, etag, err := a.link.PollAssignment(ctx, a.state.Cluster, a.state.Node, a.etag)
	if err != nil {
		return false, explainTLS(fromService(err))
	}
	if assignment != nil {
		a.assignment, a.etag = assignment, etag
		a.state.Cluster, a.state.Node = assignment.Cluster, assignment.Node
	}
	return assignment != nil, nil
}

func explainTLS(err error) error {
	if errors.As(err, new(*tls.CertificateVerificationError)) {
		return fmt.Errorf("%w. Check the URL and this machine's clock, or give the service's present trust.pem with --trust", err)
	}
	return err
}

// learnNames fills in the cluster and the node from a credential, where no flag gave them.
func (a *Agent) learnNames(ctx context.Context, c *client.Client) (*openapi.Identity, error) {
	who, err := c.GetIdentity(ctx)
	if err != nil {
		return nil, fromService(err)
	}
	hostname, _ := os.Hostname()
	a.state.Cluster, a.state.Node = cmp.Or(a.state.Cluster, who.Cluster), cmp.Or(a.state.Node, who.Node, label(hostname))
	if a.state.Cluster == "" {
		return nil, errors.New("the token names no cluster; give --cluster and --node, or put the node's enrolment token in CASERVER_TOKEN")
	}
	return who, nil
}

func (a *Agent) enrol(ctx context.Context) error {
	c, err := a.dial(a.link.trust, a.options.Token, nil)
	if err != nil {
		return err
	}
	defer c.Close()
	who, err := a.learnNames(ctx, c)
	if err != nil {
		return err
	}
	var requested x509.CertificateRequest
	if who.Role == openapi.RoleEnroll && who.Node == "" {
		requested.DNSNames = a.options.DNSNames
		for _, ip := range a.options.IPs {
			requested.IPAddresses = append(requested.IPAddresses, ip.AsSlice())
		}
	} else if len(a.options.DNSNames)+len(a.options.IPs) > 0 {
		return errors.New("--dns-name and --ip are for a node that joins with a group token; this node's names come from its record in the service")
	}
	identity, err := a.obtainFor(ctx, c, identityProfile, a.enrolmentKey(), &requested)
	if err != nil {
		return err
	}
	if err := a.identityFiles().save(identity); err != nil {
		return err
	}
	a.log.Info("enrolled", "cluster", a.state.Cluster, "node", a.state.Node)
	a.enrolled, a.tokenTried = true, false
	return a.discardEnrolmentKeys()
}

// enrolmentKey is the key with which the node enrols. After a refused identity it is named for that identity, so it is
// made after the refusal: a key that already waited may be the refused one, or have been stolen with it.
func (a *Agent) enrolmentKey() nextKey {
	if refused := a.link.identity; refused != nil {
		return a.nextKey(identityProfile + ".after-" + refused.serial())
	}
	return a.nextKey(identityProfile)
}

func (a *Agent) discardEnrolmentKeys() error {
	entries, err := os.ReadDir(a.home())
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, identityProfile+".") && strings.HasSuffix(name, nextKeySuffix) {
			err = errors.Join(err, file{path: a.home(name)}.remove())
		}
	}
	return err
}

// dialWithToken presents the identity too, without which an enrolment token is refused once it has enrolled the node.
func (a *Agent) dialWithToken() (*client.Client, error) {
	return a.dial(a.link.trust, a.options.Token, a.link.identity)
}

// revokeToken ends an enrolment token that was given to a node with a working identity, since whoever finds it could
// still enrol in the node's place. A token of any other kind has further uses, and stays.
func (a *Agent) revokeToken(ctx context.Context) error {
	c, err := a.dialWithToken()
	if err != nil {
		return err
	}
	defer c.Close()
	who, err := c.GetIdentity(ctx)
	if err != nil || who.Role != openapi.RoleEnroll || who.Node == "" {
		return err
	}
	id := strings.TrimPrefix(who.Actor, "token:")
	if _, err := c.DeleteToken(ctx, id, openapi.DeleteTokenParams{}); err != nil {
		return err
	}
	a.log.Info("revoked the enrolment token, which has done its work", "id", id)
	return nil
}

// keepServiceTrust follows a rotation of the service's own CA.
func (a *Agent) keepServiceTrust() error {
	trust := []byte(a.assignment.Trust)
	if len(trust) == 0 {
		trust = a.link.trust
	}
	if len(trust) == 0 {
		return nil
	}
	if err := a.trustFile().keep(trust); err != nil {
		return err
	}
	a.state.FirstTrust, a.link.firstTrust = a.firstTrustID(), nil
	return nil
}

// rememberService lets a first run that fails after enrolling be repeated without its flags. The names are left out
// until the tree is known to be the cluster's, so that another token may still give others.
func (a *Agent) rememberService() error {
	if a.state.Owned {
		return nil
	}
	if err := a.keepServiceTrust(); err != nil {
		return err
	}
	nameless := *a.state
	nameless.Cluster, nameless.Node = "", ""
	return nameless.save()
}

// ServiceOf returns how the node of a folder reaches its service: the URL, and the files of its trust and identity.
// The URL is empty if no agent has enrolled there, or the caller may not read what it keeps.
func ServiceOf(dir string) (url, trust, certificate, key string) {
	s, err := loadState(homePath(dir, "state.json"))
	if err != nil || !HasRun(dir) {
		return "", "", "", ""
	}
	if trustFile := (file{path: homePath(dir, "trust.pem")}); trustFile.exists() {
		trust = trustFile.path
	}
	return s.URL, trust, homePath(dir, "node.crt"), homePath(dir, "node.key")
}

// HasRun reports whether a folder holds an identity, which ties it to a service.
func HasRun(dir string) bool { return file{path: homePath(dir, "node.crt")}.exists() }
