package agent

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"caserver/internal/kubeadm"
)

const (
	probeTimeout   = 5 * time.Second
	healthTimeout  = 30 * time.Second
	etcdClientPort = "2379"
)

// A sighting is what a service's port and health command last showed.
type sighting struct {
	probed, healthy bool
	// refused means that nothing listens.
	refused bool
	cause   error
	address string
	leaf    *x509.Certificate
	// clientCAs are the subjects that it named when it asked for a client certificate.
	clientCAs []string

	unhealthySince, laggingSince time.Time
}

func (s *sighting) describe(fresh bool) string {
	if !fresh {
		return "no new process has taken the place of the old"
	}
	return fmt.Sprint(s.cause)
}

// observe looks at a service. It dials only one that runs, or that the agent knows how to restart.
func (p *pass) observe(ctx context.Context, s *service) {
	previous := cmp.Or(p.sightings[s.name], &sighting{})
	seen := &sighting{}
	if address := p.addressOf(s); address != "" {
		seen = p.probe(ctx, s, address)
	}
	if s.Health != "" {
		ctx, cancel := context.WithTimeout(ctx, healthTimeout)
		defer cancel()
		seen.cause = cmp.Or(seen.cause, p.runCommand(ctx, s, "health", s.Health))
		seen.probed, seen.healthy = true, seen.cause == nil
	}
	seen.laggingSince = previous.laggingSince
	if seen.healthy {
		p.state.Services[s.name].SeenHealthy = true
	} else {
		seen.unhealthySince = cmp.Or(previous.unhealthySince, p.now)
	}
	p.sightings[s.name] = seen
}

// addressOf takes the port from the process's own flags, so it needs no setting.
func (p *pass) addressOf(s *service) string {
	running := p.running(s.program)
	if s.Address != "" || s.healthPath == "" || len(running) == 0 && s.Restart == "" && !p.manifest(s).exists() {
		return s.Address
	}
	host, port := hostOf(p.assignment.Node, p.assignment.IPs), strconv.Itoa(p.state.APIPort)
	if s.name == etcdService {
		port = etcdClientPort
	}
	for _, process := range running {
		if s.name == apiServerService {
			host, port = process.flag("bind-address"), cmp.Or(process.flag("secure-port"), strconv.Itoa(defaultAPIPort))
			continue
		}
		for _, url := range slices.Backward(strings.Split(process.flag("listen-client-urls"), ",")) {
			if address, found := strings.CutPrefix(strings.TrimSpace(url), "https://"); found {
				host, port, _ = net.SplitHostPort(address)
			}
		}
	}
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = "localhost"
	}
	return net.JoinHostPort(host, port)
}

// probe makes one connection. It verifies nothing, since its purpose is to learn which certificate is there, and it sends no secret.
func (p *pass) probe(ctx context.Context, s *service, address string) *sighting {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	seen := &sighting{probed: true, address: address}
	var caller *credential
	if h := p.holding(s.caller); h != nil {
		caller = h.current
	}
	dialer := tls.Dialer{Config: &tls.Config{
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			seen.leaf = state.PeerCertificates[0]
			return nil
		},
		GetClientCertificate: func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
			for _, subject := range request.AcceptableCAs {
				seen.clientCAs = append(seen.clientCAs, string(subject))
			}
			return caller.tls(), nil
		},
	}}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err == nil {
		defer conn.Close()
		err = askHealth(ctx, conn, s.healthPath)
	}
	seen.healthy, seen.refused, seen.cause = err == nil, errors.Is(err, syscall.ECONNREFUSED), err
	return seen
}

func askHealth(ctx context.Context, conn net.Conn, path string) error {
	if path == "" {
		return nil
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+conn.RemoteAddr().String()+path, nil)
	if err != nil {
		return err
	}
	transport := http.Transport{DisableKeepAlives: true, DialTLSContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil }}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s answers %s", path, response.Status)
	}
	return nil
}

// advertisesTrust reports whether an API server asks its clients for exactly the CAs that are on disk.
func (p *pass) advertisesTrust(seen *sighting) bool {
	var subjects []string
	for _, name := range []string{kubeadm.KubernetesCA, kubeadm.FrontProxyCA} {
		for _, ca := range cmp.Or(p.authorities[name], &authority{}).onDisk {
			subjects = append(subjects, string(ca.RawSubject))
		}
	}
	return len(subjects) > 0 && sameSet(subjects, seen.clientCAs)
}
