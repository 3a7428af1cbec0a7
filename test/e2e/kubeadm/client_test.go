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
// Each request has a new connection, so it meets the certificates and the servers of that moment.
type user struct {
	*cluster
	roots *x509.CertPool
	token string
}

func (c *cluster) newUser() *user {
	cp1 := c.nodes["cp1"]
	roots, err := pki.ParsePool(harness.ReadFile(c.t, cp1.Path("/etc/kubernetes/pki/ca.crt")))
	harness.Check(c.t, err)
	cp1.Run(`kubectl create serviceaccount user
		kubectl create clusterrolebinding user --clusterrole cluster-admin --serviceaccount default:user`)
	u := &user{c, roots, cp1.Run("kubectl create token user --duration 24h")}
	harness.Eventually(c.t, "the user's first write", u.write)
	return u
}

// write changes a ConfigMap, as a pod would.
func (u *user) write() error {
	name := "user-" + strconv.Itoa(rand.N(20))
	body := fmt.Sprintf(`{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": %q}, "data": {"at": "%d"}}`, name, time.Now().UnixNano())
	return u.call(&tls.Config{}, "PATCH", "/configmaps/"+name+"?fieldManager=user", body,
		"Authorization", "Bearer "+u.token, "Content-Type", "application/apply-patch+yaml")
}

// read lists the ConfigMaps with the client certificate that admin.conf holds at this moment.
func (u *user) read() error {
	config, err := harness.KubeconfigTLS(u.nodes["cp1"].Path("/etc/kubernetes/admin.conf"))
	if err != nil {
		return err
	}
	return u.call(config, "GET", "/configmaps", "")
}

func (u *user) call(config *tls.Config, method, path, body string, headers ...string) error {
	request, err := http.NewRequest(method, "https://k8s.example.com:6443/api/v1/namespaces/default"+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	config.RootCAs = u.roots
	dial := func(ctx context.Context, network, _ string) (net.Conn, error) {
		return u.Dial(ctx, network, balancerIP+":6443")
	}
	client := http.Client{Timeout: 20 * time.Second, Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true, DialContext: dial}}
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
	faults   []string
}

// during makes five writes and five reads a second while work runs. None waits for the one before it.
func (u *user) during(work func()) (seen traffic) {
	var mu sync.Mutex
	var requests sync.WaitGroup
	stop := make(chan struct{})
	requests.Go(func() {
		for i := 0; ; i++ {
			select {
			case <-stop:
				return
			case <-time.After(100 * time.Millisecond):
			}
			requests.Go(func() {
				began := time.Now()
				err := []func() error{u.write, u.read}[i%2]()
				took := time.Since(began)
				mu.Lock()
				defer mu.Unlock()
				seen.requests, seen.slowest = seen.requests+1, max(seen.slowest, took)
				if err != nil || took > slowest {
					seen.faults = append(seen.faults, fmt.Sprintf("%s: %s took %s: %v", began.Format("15:04:05.000"), []string{"write", "read"}[i%2], took.Round(time.Millisecond), err))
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
	if seen.requests == 0 || len(seen.faults) > 0 {
		u.t.Errorf("the user noticed:\n%s", strings.Join(seen.faults[:min(len(seen.faults), 20)], "\n"))
	}
	if took > limit {
		u.t.Errorf("it must take under %s", limit)
	}
	u.wantNoCrash(began)
}

func (c *cluster) wantNoCrash(since time.Time) {
	c.t.Helper()
	for _, h := range c.Hosts {
		if crashes := h.Crashes(since); len(crashes) > 0 {
			c.t.Errorf("on %s, programs ended by themselves:\n%s", h.Name, strings.Join(crashes, "\n"))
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
