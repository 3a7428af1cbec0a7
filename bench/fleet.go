package main

import (
	"crypto"
	"crypto/tls"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net/http"
	"runtime"
	"time"

	"caserver/client"
	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/openapi"
)

const (
	fleetSize = 5000
	// heartbeat is how often an agent reports though nothing has changed.
	heartbeat = 4 * time.Minute
)

// workerProfiles ends with the identity, which spends a token.
var workerProfiles = []string{ca.KubeletProfile, ca.KubeletServingProfile, ca.NodeProfile}

// A node makes the calls of a worker's agent, and keeps in memory what that would write to files.
type node struct {
	lab    *lab
	name   string
	client *client.Client
	key    crypto.Signer
	// csrs and issuers are by profile.
	csrs, issuers map[string]string
	etag          string
	pace          time.Duration
	report        openapi.Report
}

func (l *lab) newNode(name string) *node {
	n := &node{lab: l, name: name, csrs: map[string]string{}, issuers: map[string]string{}, report: openapi.Report{Agent: "bench", Certificates: map[string]string{}}}
	n.makeKeys()
	return n
}

func (n *node) makeKeys() {
	for _, profile := range workerProfiles {
		csr, key := newCSR("")
		if n.csrs[profile] = string(csr); profile == ca.NodeProfile {
			n.key = key
		}
	}
}

func (n *node) obtain(profile string) {
	n.install(profile, must(n.client.Sign(n.lab.ctx, mainCluster, profile, openapi.SignRequest{CSR: n.csrs[profile]})))
}

func (n *node) install(profile string, result *openapi.SignResult) {
	if result.Status != openapi.SignStatusIssued {
		fail("%s's request for %s is %s", n.name, profile, result.Status)
	}
	n.report.Certificates[profile] = result.Serial
}

// enrol sends each node's requests from the signing generator, since real nodes bring their own processors.
func (l *lab) enrol(s *service, nodes []*node, tokens []string) {
	messages := make([][][]byte, len(nodes))
	for i, n := range nodes {
		headers := "Authorization: Bearer " + tokens[i] + "\r\nAccept: application/json\r\nContent-Type: application/json\r\n"
		for _, profile := range workerProfiles {
			messages[i] = append(messages[i], post("/v1/clusters/"+mainCluster+"/sign/"+profile, headers, encode(openapi.SignRequest{CSR: n.csrs[profile]})))
		}
	}
	var spent cost
	account := meter(s.process, s.db, &spent)
	took := l.each(len(nodes), 64, func(i int) {
		var conn connection
		conn.dial(s.address, &tls.Config{RootCAs: s.trust})
		defer conn.close()
		for j, request := range messages[i] {
			// Each reply takes its request's place.
			var response *http.Response
			if response, messages[i][j] = conn.exchange(request); response.StatusCode != http.StatusOK {
				fail("enrolling %s: %s: %s", nodes[i].name, response.Status, messages[i][j])
			}
		}
	})
	account()
	l.judgeTime("5,000 nodes enrol: three certificates and a new connection each", took, 10*time.Second)
	l.note("Its processor time", fmt.Sprintf("%s in the service, %s in Postgres, %s in the generator", span(spent.server), span(spent.postgres), span(spent.generator)))

	for i, n := range nodes {
		for j, profile := range workerProfiles {
			result := new(decode[openapi.SignResult](messages[i][j]))
			if n.install(profile, result); profile == ca.NodeProfile {
				n.client = s.as(client.Config{Certificate: new(identity(result, n.key))})
			}
		}
	}
}

// poll follows a changed assignment: it trusts the bundles, renews what another generation now signs, and reports.
func (n *node) poll() {
	assignment, etag, err := n.client.PollAssignment(n.lab.ctx, mainCluster, n.name, n.etag)
	if check(err); assignment == nil {
		return
	}
	n.etag, n.pace, n.report.Trusts = etag, time.Duration(assignment.PollSeconds)*time.Second, nil
	active := map[string]string{}
	for _, ca := range assignment.CAs {
		first := len(n.report.Trusts)
		for _, certificate := range must(pki.ParseCertificates([]byte(ca.Bundle))) {
			n.report.Trusts = append(n.report.Trusts, pki.Fingerprint(certificate.Raw))
		}
		active[ca.Name] = n.report.Trusts[first]
	}
	for _, profile := range assignment.Profiles {
		if had := n.issuers[profile.Name]; had != "" && had != active[profile.CA] {
			n.obtain(profile.Name)
		}
		n.issuers[profile.Name] = active[profile.CA]
	}
	n.sendReport()
}

func (n *node) sendReport() { check(n.client.PostReport(n.lab.ctx, mainCluster, n.name, n.report)) }

// sweep has every node poll once, without waiting for its poll interval, on a connection of its own.
func (l *lab) sweep(nodes []*node) {
	l.each(len(nodes), 64, func(i int) {
		defer nodes[i].client.Close()
		nodes[i].poll()
	})
}

func (l *lab) simulateFleet() {
	s := l.serve(l.folder())
	s.addCluster(mainCluster, openapi.KeyTypeP256)
	l.note("Register 5,000 nodes, 16 at a time", span(s.addWorkers(mainCluster, fleetSize)))
	nodes, tokens := make([]*node, fleetSize), make([]string, fleetSize)
	l.each(fleetSize, runtime.NumCPU(), func(i int) { nodes[i] = l.newNode(nodeName(mainCluster, i)) })
	l.note("Make their 5,000 tokens", span(l.each(fleetSize, 16, func(i int) {
		tokens[i] = s.newToken(openapi.TokenSpec{Role: openapi.RoleEnroll, Cluster: mainCluster, Node: nodes[i].name})
	})))
	log.Println("enrolling")
	l.enrol(s, nodes, tokens)

	// The service sets the pace by the number of agents, which it counts every few seconds.
	l.sweep(nodes)
	for pace := time.Duration(0); pace != nodes[0].pace; nodes[0].poll() {
		pace = nodes[0].pace
		l.sleep(11 * time.Second)
	}
	l.sweep(nodes)
	l.watchPolling(s, nodes)
	l.rotate(s, nodes)

	began := time.Now()
	check(s.DeleteCluster(l.ctx, mainCluster, openapi.DeleteClusterParams{Confirm: mainCluster}))
	l.note("Delete their cluster", span(time.Since(began)))
}

// watchPolling starts every node at a random point of its cycles, so the load is steady from the first moment.
func (l *lab) watchPolling(s *service, nodes []*node) {
	log.Println("watching the polls")
	var spent cost
	account, began := meter(s.process, s.db, &spent), time.Now()
	l.each(len(nodes), len(nodes), func(i int) {
		n := nodes[i]
		// As the agent does, it polls at its pace or when its report is due, and reports early sooner than come again.
		reported := -heartbeat - rand.N(heartbeat)
		for wake := reported; ; {
			if wake = min(wake+n.pace-n.pace/10+rand.N(n.pace/5), reported+heartbeat); wake >= l.poll {
				return
			}
			due := wake-reported >= heartbeat-n.pace/2
			if due {
				reported = wake
			}
			if wake < 0 {
				continue
			}
			l.sleep(wake - time.Since(began))
			if n.poll(); due {
				n.sendReport()
			}
		}
	})
	account()
	server, postgres := spent.server.Seconds()/l.poll.Seconds(), spent.postgres.Seconds()/l.poll.Seconds()
	l.judge("5,000 polling agents", "under 0.1 of a core", server+postgres < 0.1,
		"%.3f in the service and %.3f in Postgres, polling every %s; %d MB", server, postgres, span(nodes[0].pace), s.process.megabytes())
}

// rotate replaces the kubernetes CA with nodes that act at once, so its whole time bounds the service's share.
func (l *lab) rotate(s *service, nodes []*node) {
	l.each(len(nodes), runtime.NumCPU(), func(i int) { nodes[i].makeKeys() })
	began := time.Now()
	status := must(s.StartRotation(l.ctx, mainCluster, ca.KubernetesCA, openapi.RotationSpec{}))
	var slowest time.Duration
	for status.Phase != openapi.PhaseDone {
		var times []time.Duration
		for range l.rounds {
			asked := time.Now()
			must(s.GetRotation(l.ctx, mainCluster, ca.KubernetesCA))
			times = append(times, time.Since(asked))
		}
		slowest = max(slowest, median(times))
		l.sweep(nodes)
		phase := status.Phase
		l.await("the rotation's next step", func() error {
			l.sleep(200 * time.Millisecond)
			if status = must(s.GetRotation(l.ctx, mainCluster, ca.KubernetesCA)); status.Phase == phase {
				return errors.New(status.Next)
			}
			return nil
		})
	}
	l.judgeTime("Replace a CA of 5,000 nodes, their own work included", time.Since(began), time.Minute)
	l.judgeTime("Its status call, in the slowest phase", slowest, 100*time.Millisecond)
}
