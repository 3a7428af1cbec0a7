package main

import (
	"cmp"
	_ "embed"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/openapi"
)

//go:embed seed.sql
var seedSQL string

// A size is how much a seeded service holds.
type size struct{ clusters, mainNodes, nodes, certificates, revoked int }

const seededNodes = 50_000

var (
	small = size{clusters: 1, mainNodes: 10, nodes: 10, certificates: 200, revoked: 20}
	large = size{clusters: 500, mainNodes: 5000, nodes: seededNodes, certificates: 1_000_000, revoked: 100_000}
)

func (s *service) seed(z size) {
	l := s.lab
	s.addCluster(mainCluster, openapi.KeyTypeP256)
	l.each(z.clusters-1, runtime.NumCPU(), func(i int) {
		must(s.PutCluster(l.ctx, fmt.Sprint("cluster-", i), openapi.ClusterSpec{Endpoint: "k8s.example.com:6443"}))
	})
	const sample = "sample"
	must(s.PutNode(l.ctx, mainCluster, sample, openapi.NodeSpec{Roles: []string{openapi.ControlPlane, openapi.Etcd}, IPs: []string{"192.0.2.1"}}))
	for _, profile := range must(s.GetAssignment(l.ctx, mainCluster, sample)).Profiles {
		if !profile.TokenOnly {
			s.issue(profile.Name, sample, "")
		}
	}
	s.issue(customProfile, "", hostName(0))
	check(s.DeleteNode(l.ctx, mainCluster, sample, openapi.DeleteNodeParams{Confirm: sample}))

	for name, value := range map[string]int{"main_nodes": z.mainNodes, "nodes": z.nodes, "certificates": z.certificates, "revoked": z.revoked} {
		must(s.db.Exec(l.ctx, "SELECT set_config($1, $2, false)", "bench."+name, strconv.Itoa(value)))
	}
	// In a service that grew this large, autovacuum and the checkpointer would long have done the same.
	for _, sql := range []string{seedSQL, "VACUUM ANALYZE", "CHECKPOINT"} {
		must(s.db.Exec(l.ctx, sql))
	}
	log.Printf("seeded %s certificates in %s", number(query[int](l, s.db, "SELECT count(*) FROM certificates")),
		query[string](l, s.db, "SELECT pg_size_pretty(pg_database_size(current_database()))"))
}

// catchUp stands for the reports that agents would have sent on installing what part signing issued to their nodes.
func (s *service) catchUp() {
	for _, sql := range []string{
		`UPDATE reports r SET profiles = h.profiles, serials = h.serials
		FROM (SELECT node_id, array_agg(profile) AS profiles, array_agg(serial) AS serials FROM holders GROUP BY 1) h WHERE h.node_id = r.node_id`,
		"UPDATE holders SET lagging = NULL WHERE lagging IS NOT NULL",
		"VACUUM ANALYZE holders, reports",
	} {
		must(s.db.Exec(s.lab.ctx, sql))
	}
}

// issue signs in the main cluster, for a node or for a host.
func (s *service) issue(profile, node, host string) *openapi.SignResult {
	csr, _ := newCSR(host)
	return must(s.Sign(s.lab.ctx, mainCluster, profile, openapi.SignRequest{CSR: string(csr), Node: node}))
}

// serveMillion starts a service on the large database, which the first call makes.
func (l *lab) serveMillion() *service {
	if l.seeded != "" {
		return l.serve(l.seeded)
	}
	l.seeded = must(filepath.Abs(cmp.Or(l.dir, l.folder())))
	if _, err := os.Stat(filepath.Join(l.seeded, "seeded")); err != nil {
		log.Println("seeding a million certificates")
		s := l.serve(l.seeded)
		s.seed(large)
		s.stop()
		writeFile(l.seeded, "seeded", nil)
	}
	s := l.serve(l.seeded)
	l.judgeTime("Start-up at a million certificates, Postgres included", s.startUp, 2*time.Second)
	return s
}

// everyNode asks for the serving certificates of all nodes of all clusters, in a random order.
func (s *service) everyNode() signingAPI {
	rows, _ := s.db.Query(s.lab.ctx, "SELECT c.name, n.name FROM nodes n JOIN clusters c ON c.id = n.cluster_id WHERE NOT n.revoked")
	nodes := must(pgx.CollectRows(rows, pgx.RowToStructByPos[struct{ Cluster, Name string }]))
	rand.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
	clusters := query[[]string](s.lab, s.db, "SELECT array_agg(name) FROM clusters WHERE deleted_at IS NULL AND name <> $1", ca.SystemCluster)
	return s.signingAPI(s.issuers(ca.KubernetesCA, clusters...), func(i int) order {
		n := nodes[i%len(nodes)]
		return s.newOrder(n.Cluster, forNode+n.Name, "", s.token)
	})
}
