//go:build e2e

package kubeadm_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"caserver/internal/pki"
	"caserver/test/e2e/harness"
)

// slowest is the longest that a request may take during a rotation.
const slowest = 3 * time.Second

// A user calls the API through the balancer, never retries, and keeps the CA and the token that it started with.
// Most requests have a new connection, and so meet the certificates and the servers of that moment.
type user struct {
	*cluster
	roots *x509.CertPool
	token string
	// lasting keeps one HTTP/2 connection for as long as it can, as client-go does.
	lasting *http.Transport
}

func (c *cluster) newUser() *user {
	cp1 := c.nodes["cp1"]
	roots, err := pki.ParsePool(harness.ReadFile(c.t, cp1.Path("/etc/kubernetes/pki/ca.crt")))
	harness.Check(c.t, err)
	cp1.Run(`kubectl create serviceaccount user
		kubectl create clusterrolebinding user --clusterrole cluster-admin --serviceaccount default:user`)
	u := &user{cluster: c, roots: roots, token: cp1.Run("kubectl create token user --duration 24h")}
	u.lasting = u.connect(&tls.Config{})
	u.lasting.DisableKeepAlives, u.lasting.ForceAttemptHTTP2 = false, true
	c.t.Cleanup(u.lasting.CloseIdleConnections)
	harness.Eventually(c.t, "the user's first write", u.write)
	return u
}

// write changes a ConfigMap, as a pod would.
func (u *user) write() error {
	name := "user-" + strconv.Itoa(rand.N(20))
	body := fmt.Sprintf(`{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": %q}, "data": {"at": "%d"}}`, name, time.Now().UnixNano())
	return call(u.connect(&tls.Config{}), "PATCH", "/configmaps/"+name+"?fieldManager=user", body,
		"Authorization", "Bearer "+u.token, "Content-Type", "application/apply-patch+yaml")
}

// read lists the ConfigMaps with the client certificate that admin.conf holds at this moment.
func (u *user) read() error {
	config, err := harness.KubeconfigTLS(u.nodes["cp1"].Path("/etc/kubernetes/admin.conf"))
	if err != nil {
		return err
	}
	return call(u.connect(config), "GET", "/configmaps", "")
}

func (u *user) readAgain() error {
	return call(u.lasting, "GET", "/configmaps", "", "Authorization", "Bearer "+u.token)
}

func (u *user) connect(config *tls.Config) *http.Transport {
	config.RootCAs = u.roots
	dial := func(ctx context.Context, network, _ string) (net.Conn, error) {
		return u.Dial(ctx, network, balancerIP+":6443")
	}
	return &http.Transport{TLSClientConfig: config, DisableKeepAlives: true, DialContext: dial}
}

func call(transport *http.Transport, method, path, body string, headers ...string) error {
	request, err := http.NewRequest(method, "https://k8s.example.com:6443/api/v1/namespaces/default"+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	client := http.Client{Timeout: 20 * time.Second, Transport: transport}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode/100 != 2 {
		err = &harness.StatusError{Status: response.StatusCode, Body: string(reply)}
	}
	return err
}

// traffic is what a user saw.
type traffic struct {
	requests int
	slowest  time.Duration
	faults   []fault
}

// A fault is a request that failed, or was slow.
type fault struct {
	began time.Time
	text  string
}

func (f fault) String() string {
	return f.began.Format("15:04:05.000 ") + strings.TrimSpace(f.text) + "\n"
}

// during makes five requests of each kind a second while work runs. None waits for the one before it.
func (u *user) during(work func()) (seen traffic) {
	var mu sync.Mutex
	var requests sync.WaitGroup
	stop := make(chan struct{})
	requests.Go(func() {
		for i := 0; ; i++ {
			select {
			case <-stop:
				return
			case <-time.After(time.Second / 15):
			}
			requests.Go(func() {
				began := time.Now()
				err := []func() error{u.write, u.read, u.readAgain}[i%3]()
				took := time.Since(began)
				mu.Lock()
				defer mu.Unlock()
				seen.requests, seen.slowest = seen.requests+1, max(seen.slowest, took)
				if err != nil || took > slowest {
					seen.faults = append(seen.faults, fault{began, fmt.Sprintf("%s took %s: %v", []string{"write", "read", "read over HTTP/2"}[i%3], took.Round(time.Millisecond), err)})
				}
			})
		}
	})
	func() {
		defer requests.Wait()
		defer close(stop)
		work()
	}()
	return seen
}

// rotate runs a command that follows a rotation to its end, which neither the user nor any program may notice.
// The limit is the documented one.
func (u *user) rotate(command string, limit time.Duration) {
	u.t.Helper()
	began := time.Now()
	var took time.Duration
	seen := u.during(func() {
		u.admin.Run(command)
		took = time.Since(began)
	})
	u.t.Logf("%s took %s: %d requests, %d failed or slow, the slowest %s", command, took.Round(time.Second), seen.requests, len(seen.faults), seen.slowest.Round(time.Millisecond))
	if faults := u.withoutKnownLimits(began, seen.faults); seen.requests == 0 || len(faults) > 0 {
		u.t.Errorf("the user noticed:\n%v", faults[:min(len(faults), 20)])
	}
	if took > limit {
		u.t.Errorf("it must take under %s", limit)
	}
	u.wantNoCrash(began)
}

// withoutKnownLimits logs and leaves out the two failures that the manual says no order of restarts can prevent: a
// write made in the instant of a handover of etcd's leadership, of which each phase may have one, and a request on
// a lasting connection that crosses the API server's GOAWAY.
func (c *cluster) withoutKnownLimits(since time.Time, faults []fault) []fault {
	c.t.Helper()
	var handovers []time.Time
	for _, h := range c.nodes {
		logs, _ := h.Try("cat /var/log/pods/kube-system_etcd-*/etcd/*.log | grep 'starts to transfer leadership'")
		for line := range strings.Lines(logs) {
			if at, _ := time.Parse(time.RFC3339Nano, strings.Fields(line)[0]); at.After(since) {
				handovers = append(handovers, at)
			}
		}
	}
	if len(handovers) > 2 {
		c.t.Errorf("etcd's leadership was handed over at %v", handovers)
	}
	return slices.DeleteFunc(faults, func(f fault) bool {
		byEtcd := strings.HasPrefix(f.text, "write") && (strings.Contains(f.text, "etcdserver: ") || strings.Contains(f.text, "raft proposal dropped"))
		during := slices.ContainsFunc(handovers, func(at time.Time) bool { return at.Sub(f.began).Abs() < 100*time.Millisecond })
		crossed := strings.HasPrefix(f.text, "read over HTTP/2") && strings.Contains(f.text, "apiserver is shutting down")
		known := byEtcd && during || crossed
		if known {
			c.t.Logf("a known limit: %v", f)
		}
		return known
	})
}

// wantNoCrash logs and leaves out one end of a program in the course of its own restart, which the manual lists as
// a known limit. A second would point to a fault in the order of the steps.
func (c *cluster) wantNoCrash(since time.Time) {
	c.t.Helper()
	outages, excused := c.outages(since), false
	ended := regexp.MustCompile(`^(?:kube-)?([\w-]+): .* time="([^"]+)"`)
	for _, h := range c.Hosts {
		for _, crash := range h.Crashes(since) {
			match := ended.FindStringSubmatch(crash)
			if match != nil && !excused && slices.ContainsFunc(outages[match[1]], func(o outage) bool {
				return o.node == h.Name && o.from < match[2] && match[2] < o.until
			}) {
				c.t.Logf("a known limit, on %s: %s", h.Name, crash)
				excused = true
				continue
			}
			delays := regexp.MustCompile(`.*Error syncing pod.*`).FindAllString(h.Journal(since, "-u kubelet"), -1)
			c.t.Errorf("on %s, a program ended by itself:\n%s%s", h.Name, crash, strings.Join(delays, "\n"))
		}
	}
}

// rotateEverything replaces each CA alone, and then all together, as many times in a row as LAB_ROUNDS says.
// Without that variable it takes only the CAs that are named.
func (u *user) rotateEverything(cas ...string) {
	rounds, _ := strconv.Atoi(os.Getenv("LAB_ROUNDS"))
	if rounds > 0 {
		cas = []string{"etcd", "kubernetes", "front-proxy", "node"}
	}
	for range max(rounds, 1) {
		for _, ca := range cas {
			u.rotate("caserver ca rotate "+ca+" -c prod", 3*time.Minute)
		}
		u.rotate("caserver cluster rotate prod", 5*time.Minute)
	}
}
