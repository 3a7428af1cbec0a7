package agent

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"caserver/internal/kubeadm"
)

const (
	probeTimeout  = 5 * time.Second
	healthTimeout = 30 * time.Second
)

// A prober finds out whether the node's services work, and which certificates they present.
type prober struct {
	*plan
	// probes holds the latest result for each service, and outlasts the pass.
	probes map[string]*probeResult
}

// A probeResult is what a service's processes, port and health command last showed.
type probeResult struct {
	// installed is false for one of kubeadm's programs that does not run, and that nothing is trying to start.
	installed bool
	// probed says that it has a port or a command to ask. Without either, it is healthy if it runs.
	probed, healthy bool
	// refused means that nothing listens.
	refused bool
	cause   error
	address string
	leaf    *x509.Certificate
	// clientCAs are the subjects that it named when it asked for a client certificate.
	clientCAs []string

	// since is when it was first seen to be as healthy or unhealthy as it is.
	since time.Time
	// laggingSince is when its port was first seen not to have followed the files.
	laggingSince time.Time
}

// An endpoint is where a service is probed.
type endpoint struct {
	// address is the HOST:PORT at which it speaks TLS, and health the URL that says whether it works. Either may be missing.
	address string
	health  *url.URL
}

// at is the same endpoint on another node.
func (e endpoint) at(host string) endpoint {
	_, port, _ := net.SplitHostPort(e.address)
	there := endpoint{address: net.JoinHostPort(host, port)}
	if e.health != nil {
		there.health = &url.URL{Scheme: e.health.Scheme, Host: net.JoinHostPort(host, e.health.Port()), Path: e.health.Path}
	}
	return there
}

// observe probes a service.
func (p *prober) observe(ctx context.Context, s *service) {
	now, running, record := p.options.Now(), p.processes.of(s.program), p.state.Services[s.name]
	seen := p.probe(ctx, s, p.endpointOf(s))
	if s.Health != "" {
		ctx, cancel := context.WithTimeout(ctx, healthTimeout)
		defer cancel()
		seen.probed, seen.cause = true, cmp.Or(seen.cause, runCommand(ctx, p.options.Dir, s, "health", s.Health))
	}
	if !seen.probed && s.program != "" && len(running) == 0 {
		seen.cause = errors.New("it does not run")
	}
	seen.healthy, seen.since = seen.cause == nil, now
	if previous := p.probes[s.name]; previous != nil {
		if seen.laggingSince = previous.laggingSince; previous.healthy == seen.healthy {
			seen.since = previous.since
		}
	}
	record.SeenHealthy = record.SeenHealthy || seen.healthy
	// A program in a crash loop usually has no process, so a missing process does not show that it was removed.
	alive := seen.healthy || len(running) > 0
	configured := s.program == "" || s.hasManifest()
	supervised := func() bool { return record.SeenHealthy && (s.Restart != "" || systemdWants(ctx, s.program)) }
	seen.installed = alive || configured || supervised()
	p.probes[s.name] = seen
}

// systemdWants reports whether a unit runs, is about to be started again, or has failed: anything but stopped.
func systemdWants(ctx context.Context, unit string) bool {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	state, _ := exec.CommandContext(ctx, "systemctl", "is-active", unit).Output()
	return slices.Contains([]string{"active", "activating", "failed"}, strings.TrimSpace(string(state)))
}

// endpointOf takes the ports from the process's own flags, so they need no setting. A program that does not run is
// dialled only if it could be running unseen.
func (p *prober) endpointOf(s *service) (e endpoint) {
	var command process
	mayRunUnseen := s.Address != "" || s.Restart != "" && s.quorum
	switch running := p.processes.of(s.program); {
	case len(running) > 0:
		command = running[0]
	case s.manifest != nil:
		command.args = s.manifest.Args
	case s.program == "" || !mayRunUnseen:
		return endpoint{address: s.Address}
	}
	own, scheme, path := hostOf(p.assignment.Node, p.assignment.IPs), "https", "/healthz"
	listens := func(hostFlag, portFlag, port string) string {
		return dialable(command.flag(hostFlag), cmp.Or(command.flag(portFlag), port))
	}
	switch s.name {
	case etcdService:
		e.address, path = net.JoinHostPort(own, "2379"), "/health"
		if client := firstURL(command.flag("listen-client-urls"), "https"); client != nil {
			e.address = client.Host
		}
		// With this flag the client URLs speak only gRPC.
		separate := command.flag("listen-client-http-urls")
		e.health = cmp.Or(firstURL(separate, "https"), firstURL(separate, "http"))
	case apiServerService:
		e.address, path = listens("bind-address", "secure-port", strconv.Itoa(defaultAPIPort)), "/readyz"
		if command.args == nil {
			e.address = net.JoinHostPort(own, strconv.Itoa(p.state.APIPort))
		}
	case managerService:
		e.address = listens("bind-address", "secure-port", "10257")
	case schedulerService:
		e.address = listens("bind-address", "secure-port", "10259")
	case kubeletService:
		e.address, scheme = listens("healthz-bind-address", "healthz-port", "10248"), "http"
	}
	if s.Address != "" {
		e.address, scheme = s.Address, "https"
	}
	if strings.HasSuffix(e.address, ":0") {
		return endpoint{}
	}
	e.health = cmp.Or(e.health, &url.URL{Scheme: scheme, Host: e.address})
	if e.health.Path = path; scheme == "http" {
		e.address = ""
	}
	// A kubelet's TLS port shows its health only to a caller with rights.
	if s.name == kubeletService && s.Address != "" {
		e.health = nil
	}
	return e
}

// firstURL finds the first of a flag's URLs that has a scheme, or returns nil.
func firstURL(list, scheme string) *url.URL {
	for text := range strings.SplitSeq(list, ",") {
		if u, err := url.Parse(strings.TrimSpace(text)); err == nil && u.Scheme == scheme {
			return &url.URL{Scheme: scheme, Host: dialable(u.Hostname(), u.Port())}
		}
	}
	return nil
}

func dialable(host, port string) string {
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = "localhost"
	}
	return net.JoinHostPort(host, port)
}

// probe makes one connection to each of an endpoint's ports.
func (p *prober) probe(ctx context.Context, s *service, e endpoint) *probeResult {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	seen := &probeResult{probed: e.address != "" || e.health != nil, address: e.address}
	if e.address != "" && (e.health == nil || e.health.Host != e.address) {
		var conn net.Conn
		if conn, seen.cause = p.dialer(s, seen).DialContext(ctx, "tcp", e.address); seen.cause == nil {
			conn.Close()
		}
	}
	if e.health != nil && seen.cause == nil {
		_, seen.cause = p.fetch(ctx, s, e.health, "", seen)
	}
	seen.healthy, seen.refused = seen.cause == nil, errors.Is(seen.cause, syscall.ECONNREFUSED)
	return seen
}

// dialer notes in seen what the handshake shows. It verifies nothing, since its purpose is to learn which certificate
// is there, and it sends no secret.
func (p *prober) dialer(s *service, seen *probeResult) *tls.Dialer {
	var caller *credential
	if l := p.leaf(s.caller); l != nil {
		caller = l.current
	}
	return &tls.Dialer{Config: &tls.Config{
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			seen.leaf = state.PeerCertificates[0]
			return nil
		},
		GetClientCertificate: func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
			seen.clientCAs = nil
			for _, subject := range request.AcceptableCAs {
				seen.clientCAs = append(seen.clientCAs, string(subject))
			}
			return caller.tls(), nil
		},
	}}
}

// fetch returns the body of a page that answers 200. With a body of its own it is a POST.
func (p *prober) fetch(ctx context.Context, s *service, page *url.URL, body string, seen *probeResult) ([]byte, error) {
	// The connection is made here, since a transport's own dial may outlive the request and go on writing to seen.
	dial := new(net.Dialer).DialContext
	if page.Scheme == "https" {
		dial = p.dialer(s, seen).DialContext
	}
	conn, err := dial(ctx, "tcp", page.Host)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	method := http.MethodGet
	if body != "" {
		method = http.MethodPost
	}
	request, err := http.NewRequestWithContext(ctx, method, page.String(), strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	connected := func(context.Context, string, string) (net.Conn, error) { return conn, nil }
	response, err := (&http.Transport{DisableKeepAlives: true, DialContext: connected, DialTLSContext: connected}).RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s answers %s", page.Path, response.Status)
	}
	return io.ReadAll(io.LimitReader(response.Body, 1<<20))
}

// advertises reports whether a service asks its clients for exactly the CAs that are on disk under these names.
func (p *prober) advertises(seen *probeResult, cas ...string) bool {
	var subjects []string
	for _, name := range cas {
		for _, ca := range cmp.Or(p.cas[name], &managedCA{}).onDisk {
			subjects = append(subjects, string(ca.RawSubject))
		}
	}
	return len(subjects) > 0 && sameSet(subjects, seen.clientCAs)
}

// hasClientCAs reports whether an API server has taken up the CAs that it watches the files for.
func (p *prober) hasClientCAs(seen *probeResult) bool {
	return p.advertises(seen, kubeadm.KubernetesCA, kubeadm.FrontProxyCA)
}
