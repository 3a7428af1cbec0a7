package service

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"caserver/internal/pki"
	"caserver/openapi"
)

func TestBuiltInProfilesNeedOnlyAKey(t *testing.T) {
	c := onShared(t).kubernetes()
	server, client := x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth
	type usages = []x509.ExtKeyUsage
	const loopback = " localhost 127.0.0.1 ::1"
	for _, want := range []struct {
		profile, ca, commonName, group string
		usages                         usages
		names                          string
	}{
		{"apiserver", "kubernetes", "kube-apiserver", "", usages{server}, "k8s.example.com k8s kubernetes kubernetes.default kubernetes.default.svc kubernetes.default.svc.cluster.local 10.96.0.1 cp1 192.0.2.10"},
		{"apiserver-kubelet-client", "kubernetes", "kube-apiserver-kubelet-client", "kubeadm:cluster-admins", usages{client}, ""},
		{"controller-manager", "kubernetes", "system:kube-controller-manager", "", usages{client}, ""},
		{"scheduler", "kubernetes", "system:kube-scheduler", "", usages{client}, ""},
		{"admin", "kubernetes", "kubernetes-admin", "kubeadm:cluster-admins", usages{client}, ""},
		{"super-admin", "kubernetes", "kubernetes-super-admin", "system:masters", usages{client}, ""},
		{"kubelet", "kubernetes", "system:node:cp1", "system:nodes", usages{client}, ""},
		{"kubelet-serving", "kubernetes", "system:node:cp1", "system:nodes", usages{server}, "cp1 192.0.2.10"},
		{"etcd-server", "etcd", "cp1", "", usages{server, client}, "cp1 192.0.2.10" + loopback},
		{"etcd-peer", "etcd", "cp1", "", usages{server, client}, "cp1 192.0.2.10" + loopback},
		{"etcd-healthcheck-client", "etcd", "kube-etcd-healthcheck-client", "", usages{client}, ""},
		{"etcd-client", "etcd", "kube-apiserver-etcd-client", "", usages{client}, ""},
		{"front-proxy-client", "front-proxy", "front-proxy-client", "", usages{client}, ""},
		{"node", "node", "cp1", "", usages{client}, ""},
	} {
		l := c.issue(want.profile, "cp1")
		equal(t, want.profile+" CN", l.Subject.CommonName, want.commonName)
		inOrder(t, want.profile+" O", l.Subject.Organization, strings.Fields(want.group)...)
		equal(t, want.profile+" usages", l.ExtKeyUsage, want.usages)
		sameSet(t, want.profile+" names", l.names(), strings.Fields(want.names)...)
		if !strings.HasSuffix(want.commonName, "cp1") {
			inOrder(t, want.profile+" OU", l.Subject.OrganizationalUnit, "cp1")
		}
		for _, ca := range []string{"kubernetes", "etcd", "front-proxy", "node"} {
			equal(t, want.profile+" verifies under "+ca, c.trusts(l, c.bundle(ca)...), ca == want.ca)
		}
	}
}

func withExtensions(t *testing.T, key crypto.Signer, extensions ...pkix.Extension) openapi.SignRequest {
	request := requested(t, "C=NL", "ST=Utrecht", "L=Utrecht", "O=Example", "OU=Platform", "CN=w1")
	request.ExtraExtensions = extensions
	return openapi.SignRequest{CSR: string(must(pki.NewCSR(key, request))(t)), Node: "w1"}
}

func TestNothingIsCopiedFromACSR(t *testing.T) {
	c, key := onShared(t).kubernetes(), newKey(t)
	private, codeSigning := asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 32473, 1}, []asn1.ObjectIdentifier{{1, 3, 6, 1, 5, 5, 7, 3, 3}}
	l := c.issueWith(key, "kubelet-serving", withExtensions(t, key,
		pkix.Extension{Id: pki.OIDBasicConstraints, Critical: true, Value: must(asn1.Marshal(struct{}{}))(t)},
		pkix.Extension{Id: pki.OIDKeyUsage, Value: must(asn1.Marshal(asn1.BitString{Bytes: []byte{0b100}, BitLength: 6}))(t)},
		pkix.Extension{Id: asn1.ObjectIdentifier{2, 5, 29, 37}, Value: must(asn1.Marshal(codeSigning))(t)},
		pkix.Extension{Id: private, Value: asn1.NullBytes},
	))
	equal(t, "subject", l.Subject.String(), "CN=system:node:w1,O=system:nodes")
	equal(t, "key usage", l.KeyUsage, x509.KeyUsageDigitalSignature)
	equal(t, "extended usage", l.ExtKeyUsage, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth})
	equal(t, "has the private extension", slices.ContainsFunc(l.Extensions, func(e pkix.Extension) bool { return e.Id.Equal(private) }), false)

	isCA := pkix.Extension{Id: pki.OIDBasicConstraints, Value: must(asn1.Marshal(struct{ IsCA bool }{true}))(t)}
	refused(c.Sign(ctx, c.name, "kubelet-serving", withExtensions(t, key, isCA)))(t, "ca_not_allowed", "CA:TRUE")
}

func TestARequestedValueThatCannotBeGrantedIsRefusedByName(t *testing.T) {
	c := onShared(t).kubernetes()
	c.addCA("db", openapi.CASpec{})
	c.setProfile("any", openapi.ProfileSpec{CA: "kubernetes", Usages: bothUsages, Wildcards: true, Allow: openapi.Allow{
		CommonNames: []string{"**"}, DNSNames: []string{"**"}, IPRanges: []string{"0.0.0.0/0"}, Organizations: []string{"*"},
	}})
	for _, test := range []struct{ profile, node, items, code, words string }{
		{"apiserver", "cp1", "DNS=k8s.corp.example", "name_not_allowed", "k8s.corp.example extra_names"},
		{"kubelet-serving", "w1", "DNS=w2", "name_not_allowed", "w2 dns_names"},
		{"kubelet-serving", "w1", "IP=192.0.2.22", "name_not_allowed", "192.0.2.22"},
		{"kubelet-serving", "w1", "URI=spiffe://example.com/w1", "name_not_allowed", "spiffe://example.com/w1"},
		{"kubelet-serving", "w1", "email=ops@example.com", "name_not_allowed", "ops@example.com"},
		{"kubelet", "w1", "DNS=w1", "name_not_allowed", "SANs"},
		{"kubelet", "w1", "CN=system:node:w2", "subject_not_allowed", "system:node:w2"},
		{"kubelet", "w1", "CN=system:node:w1 CN=admin", "subject_not_allowed", "CNs admin"},
		{"kubelet", "w1", "O=system:masters", "subject_not_allowed", "system:masters"},
		{"etcd-peer", "w1", "", "role_not_allowed", "etcd worker"},
		{"etcd-peer", "", "", "invalid", "node=NAME"},
		{"etcd-peer", "cp9", "", "not_found", "cp9"},
		{"etcd", "cp1", "", "not_found", "etcd-peer"},
		{"user", "", "CN=system:admin", "subject_not_allowed", "reserved"},
		{"user", "", "CN=kubernetes-admin", "subject_not_allowed", "reserved"},
		{"user", "", "CN=auditor O=developers", "subject_not_allowed", "developers allow.organizations"},
		{"db", "", "", "name_not_allowed", "CN"},
		{"db", "", "DNS=a.b.db.example.com", "name_not_allowed", "a.b.db.example.com allow.dns_names"},
		{"db", "", "DNS=*.db.example.com", "name_not_allowed", "wildcards"},
		{"db", "", "CN=*.db.example.com", "name_not_allowed", "wildcards"},
		{"db", "", "DNS=a.db.example.com IP=203.0.113.1", "name_not_allowed", "203.0.113.1 ip_ranges"},
		{"db", "", "DNS=203.0.113.1", "name_not_allowed", "203.0.113.1 ip_ranges"},
		{"db", "", "CN=203.0.113.1", "name_not_allowed", "203.0.113.1 ip_ranges"},
		{"db", "", "URI=spiffe://example.com/db/../admin", "name_not_allowed", "URI"},
		{"db", "", "CN=root DNS=a.db.example.com", "subject_not_allowed", "root common_names"},
		{"any", "", "DNS=K8s.Example.com.", "name_not_allowed", "API server"},
		{"any", "", "DNS=*.example.com", "name_not_allowed", "API server"},
		{"any", "", "IP=10.96.0.1", "name_not_allowed", "API server"},
		{"any", "", "IP=192.0.2.10", "name_not_allowed", "control-plane"},
		{"any", "", "CN=system:kube-scheduler DNS=app.example.org", "subject_not_allowed", "reserved"},
		{"any", "", "O=system:masters DNS=app.example.org", "subject_not_allowed", "system:masters"},
		{"any", "", "O=kubeadm:cluster-admins DNS=app.example.org", "subject_not_allowed", "kubeadm:cluster-admins"},
	} {
		refused(c.ask(test.profile, test.node, strings.Fields(test.items)...))(t, test.code, strings.Fields(test.words)...)
	}
	inOrder(t, "issued", c.inventory(openapi.ListCertificatesParams{}))
}

func TestNamesAreNormalisedBeforePolicy(t *testing.T) {
	c := onShared(t).generic()
	l := c.issue("db", "", "DNS=A.DB.Example.COM.", "DNS=a.db.example.com", "DNS=198.51.100.7", "IP=::ffff:198.51.100.7", "DNS=2001:DB8:0::1")
	inOrder(t, "DNS names", l.DNSNames, "a.db.example.com")
	sameSet(t, "names", l.names(), "a.db.example.com", "198.51.100.7", "2001:db8::1")
	inOrder(t, "a lone CN as a SAN", c.issue("db", "", "CN=Bücher.db.example.com").DNSNames, "xn--bcher-kva.db.example.com")

	var subject pkix.RDNSequence
	must(asn1.Unmarshal(c.issue("db", "", "O=writers", "O=readers", "CN=b.db.example.com").RawSubject, &subject))(t)
	inOrder(t, "RDNs", each(subject, func(rdn pkix.RelativeDistinguishedNameSET) string { return pkix.RDNSequence{rdn}.String() }),
		"O=writers", "O=readers", "CN=b.db.example.com")
}

func TestAWildcardIsSignedOnlyWhereSwitchedOn(t *testing.T) {
	c := onShared(t).generic()
	c.setProfile("db", openapi.ProfileSpec{CA: "db", Usages: serverOnly, Wildcards: true, Allow: openapi.Allow{DNSNames: []string{"*.db.example.com"}}})
	succeed(t, c.issue("db", "", "DNS=*.db.example.com").VerifyHostname("a.db.example.com"))
	for _, wider := range []string{"DNS=*.example.com", "DNS=*.*.example.com", "DNS=a*.db.example.com"} {
		refused(c.ask("db", "", wider))(t, "name_not_allowed")
	}
}

func TestANameBelongsToOneNode(t *testing.T) {
	c := onShared(t).kubernetes()
	for _, spec := range []openapi.NodeSpec{
		{DNSNames: []string{"W1."}}, {IPs: []string{"::ffff:192.0.2.21"}},
		{DNSNames: []string{"k8s.example.com"}}, {DNSNames: []string{"kubernetes.default"}}, {IPs: []string{"10.96.0.1"}},
	} {
		refused(c.PutNode(ctx, c.name, "w3", spec))(t, "name_taken")
	}
	inOrder(t, "a free short form", c.addNode("w3.a.example.com", worker).ShortNames, "w3")
	inOrder(t, "a taken short form", c.addNode("w3.b.example.com", worker).ShortNames)
	inOrder(t, "the API server's short form", c.addNode("k8s.a.example.com", worker).ShortNames)
	sameSet(t, "names", c.issue("kubelet-serving", "w3.a.example.com").names(), "w3.a.example.com", "w3")

	c.viaPeer().addNode("w3", worker)
	sameSet(t, "names once another node is called w3", c.issue("kubelet-serving", "w3.a.example.com").names(), "w3.a.example.com")
	for _, name := range []string{"192.0.2.21", "w3.a.example.com", "*.a.example.com"} {
		refused(c.PutCluster(ctx, c.name, openapi.ClusterSpec{Endpoint: "k8s.example.com", ExtraNames: []string{name}}))(t, "name_taken", "not a control-plane node")
	}
	must(c.PutNode(ctx, c.name, "cp2", openapi.NodeSpec{Roles: member, DNSNames: []string{"k8s.example.com"}}))(t)
}

func TestAKeyBelongsToOneHolder(t *testing.T) {
	c := onShared(t).kubernetes()
	own := c.issue("kubelet", "w1")
	must(c.askWith(own.key, "kubelet-serving", "w1"))(t)
	refused(c.viaPeer().askWith(own.key, "kubelet", "w2"))(t, "key_in_use", "w1")
	refused(c.another().generic().askWith(own.key, "db", "", "CN=a.db.example.com"))(t, "key_in_use", "another cluster")

	ca := outsider(t, authority("db"), nil)
	c.addCA("db", openapi.CASpec{Certificate: ca.pem(), Key: keyPEM(t, ca.key)})
	serviceAccount := must(pki.ParsePrivateKey(must(c.GetServiceAccountKey(ctx, c.name))(t)))(t)
	for _, key := range []crypto.Signer{ca.key, serviceAccount} {
		refused(c.askWith(key, "kubelet", "w1"))(t, "key_in_use", "CA")
	}
	c.viaPeer().revoke(own, "keyCompromise")
	refused(c.askWith(own.key, "kubelet", "w1"))(t, "key_compromised")
}

func TestRacingHoldersCannotShareAKey(t *testing.T) {
	c, key := onShared(t).generic(), newKey(t)
	replicas := []*cluster{c, c.viaPeer()}
	_, errs := together(20, func(i int) (*openapi.SignResult, error) {
		return replicas[i%2].askWith(key, "db", "", fmt.Sprintf("DNS=h%d.db.example.com", i))
	})
	errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
	equal(t, "refusals", len(errs), 19)
	for _, err := range errs {
		refused(err)(t, "key_in_use")
	}
}

func TestLeafKeyTypes(t *testing.T) {
	c := onShared(t).generic()
	curve := func(c elliptic.Curve) crypto.Signer { return must(ecdsa.GenerateKey(c, rand.Reader))(t) }
	_, edwards, err := ed25519.GenerateKey(rand.Reader)
	succeed(t, err)
	for _, key := range []crypto.Signer{must(rsa.GenerateKey(rand.Reader, 2048))(t), curve(elliptic.P384()), curve(elliptic.P521()), edwards} {
		l := c.issueWith(key, "db", openapi.SignRequest{}, "CN=a.db.example.com")
		equal(t, "the certificate is for the key", pki.SameKey(l.PublicKey, key.Public()), true)
	}
	refused(c.askWith(must(rsa.GenerateKey(rand.Reader, 1024))(t), "db", "", "CN=a.db.example.com"))(t, "key_not_allowed", "rsa-1024")
	refused(c.askWith(curve(elliptic.P224()), "db", "", "CN=a.db.example.com"))(t, "key_not_allowed", "p224")
}

func TestLifetimes(t *testing.T) {
	c := onShared(t).generic()
	for ttl, span := range map[string]time.Duration{"": 90*day + 5*time.Minute, "365d": 365*day + 5*time.Minute, "10m": 11 * time.Minute} {
		l := c.host("a", ttl)
		equal(t, "validity with ttl "+ttl, l.NotAfter.Sub(l.NotBefore), span)
		equal(t, "not_after", l.result.NotAfter, l.NotAfter)
		equal(t, "renew_after", l.result.RenewAfter, l.NotBefore.Add(span/3*2))
	}
	for ttl, code := range map[string]string{"366d": "ttl_too_long", "0s": "invalid", "-1h": "invalid", "90": "invalid", "9999999d": "invalid"} {
		refused(c.Sign(ctx, c.name, "db", openapi.SignRequest{CSR: csrFor(t, newKey(t), "CN=a.db.example.com"), TTL: ttl}))(t, code, "ttl")
	}
	ca := must(c.GetCA(ctx, c.name, "db"))(t).Generations[0]
	equal(t, "the CA is backdated", ca.CreatedAt.Sub(ca.NotBefore).Truncate(time.Minute), 5*time.Minute)

	brief := c.addCA("brief", openapi.CASpec{TTL: "2d"}).Generations[0]
	l := c.issue("brief", "", "CN=a.db.example.com")
	equal(t, "end of a capped leaf", l.NotAfter, brief.NotAfter)
	mentions(t, fmt.Sprint(l.result.Warnings), "capped")
	mentions(t, must(c.send("POST ~/sign/brief", csrFor(t, l.key, "CN=a.db.example.com")))(t).header.Get("Caserver-Warning"), "capped")
}

func TestSerialsAreReadAsOpenSSLPrintsThem(t *testing.T) {
	c := onShared(t).generic()
	l := c.host("a", "")
	equal(t, "serial", l.serial, l.SerialNumber.Text(16))
	equal(t, "has more than 128 bits", l.SerialNumber.BitLen() > 128, true)
	colons := strings.Join(regexp.MustCompile("..").FindAllString(l.serial, -1), ":")
	for _, spelling := range []string{strings.ToUpper(l.serial), "serial=" + strings.ToUpper(l.serial), colons, "00:" + colons, "0x" + l.serial, " " + colons + "\n"} {
		equal(t, spelling, must(c.GetCertificate(ctx, spelling))(t).Certificate, l.pem())
	}
}

func TestDryRunShowsThePlanAndChangesNothing(t *testing.T) {
	c, key := onShared(t).kubernetes(), newKey(t)
	node := c.as(c.enrolment("w1"))
	dry := must(node.Sign(ctx, c.name, "kubelet-serving", openapi.SignRequest{CSR: csrFor(t, key), DryRun: true}))(t)
	equal(t, "certificate", dry.Certificate, "")
	equal(t, "subject", dry.Plan.Subject, openapi.Subject{CommonName: "system:node:w1", Organizations: []string{"system:nodes"}})
	refused(node.Sign(ctx, c.name, "kubelet-serving", openapi.SignRequest{CSR: csrFor(t, key, "DNS=w2"), DryRun: true}))(t, "name_not_allowed")
	for _, query := range []string{"dry_run=true", "dry_run=1", "dry_run", "node=w1&dry_run"} {
		mentions(t, must(node.send("POST ~/sign/kubelet?"+query, csrFor(t, key), acceptJSON))(t).body, `"status":"dry_run"`)
	}
	refused(node.send("POST ~/sign/kubelet?dry_run=true", csrFor(t, key)))(t, "bad_request", acceptJSON)
	inOrder(t, "issued", c.inventory(openapi.ListCertificatesParams{}))

	// Neither the token nor the key is used up.
	sameSet(t, "names", node.issue("kubelet-serving", "").names(), slices.Concat(dry.Plan.DNSNames, dry.Plan.IPs)...)
	must(c.askWith(key, "kubelet", "w2"))(t)
}
