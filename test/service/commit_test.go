package service

import (
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"

	"caserver/internal/pki"
	"caserver/openapi"
)

// In each case the first replica has the old state in its caches when the other changes it.
func TestAChangeOnOneReplicaBindsTheOtherAtOnce(t *testing.T) {
	c := onShared(t).kubernetes()
	peer := c.viaPeer()

	c.issue("kubelet-serving", "w1")
	peer.addNode("w1", worker, "192.0.2.99")
	sameSet(t, "names", c.issue("kubelet-serving", "w1").names(), "w1", "192.0.2.99")
	peer.addNode("w1", []string{"storage"})
	refused(c.ask("kubelet-serving", "w1"))(t, "role_not_allowed")
	peer.addNode("w1", worker)
	c.issue("kubelet-serving", "w1")

	peer.setProfile("kubelet-serving", openapi.ProfileSpec{Approval: openapi.ApprovalManual})
	equal(t, "status", must(c.ask("kubelet-serving", "w1"))(t).Status, openapi.SignStatusPending)

	must(peer.StartRotation(ctx, c.name, "etcd", openapi.RotationSpec{Manual: true}))(t)
	c.issue("etcd-peer", "cp1")
	must(peer.AdvanceRotation(ctx, c.name, "etcd", openapi.Advance{Force: true}))(t)
	equal(t, "generation", c.record(c.issue("etcd-peer", "cp1")).Generation, 2)

	c.issue("kubelet", "w2")
	succeed(t, peer.DeleteNode(ctx, c.name, "w2", openapi.DeleteNodeParams{}))
	refused(c.ask("kubelet", "w2"))(t, "not_found")

	succeed(t, peer.DeleteCluster(ctx, c.name, openapi.DeleteClusterParams{Confirm: c.name}))
	refused(c.ask("kubelet", "w1"))(t, "not_found")
}

func TestACertificateEndsAtOnceForPollsAndReports(t *testing.T) {
	c := onShared(t).kubernetes()
	peer := c.viaPeer()
	report := func(node *cluster, agent string) error {
		return node.PostReport(ctx, c.name, "w1", openapi.Report{Agent: agent})
	}
	for name, call := range map[string]func(*cluster) error{
		"poll":       func(node *cluster) error { _, err := node.GetAssignment(ctx, c.name, "w1"); return err },
		"report":     func(node *cluster) error { return report(node, "late") },
		"bad report": func(node *cluster) error { _, err := node.send("POST ~/nodes/w1/report", "{"); return err },
	} {
		for _, end := range []func(*leaf){
			func(l *leaf) { peer.revoke(l, "") },
			func(*leaf) {
				for phase := peer.rotate("node", openapi.RotationSpec{Compromised: true, Acknowledge: true, Manual: true}).Phase; phase != openapi.PhaseDone; {
					phase = peer.force("node").Phase
				}
			},
		} {
			identity := c.issue("node", "w1")
			node := c.showing(identity)
			succeed(t, report(node, "first"))
			// Another change to the cluster only has the certificate read again.
			peer.setProfile("kubelet", openapi.ProfileSpec{TTL: "30d"})
			succeed(t, report(node, name))
			end(identity)
			refused(call(node))(t, "unauthenticated")
			equal(t, "the report that stands", must(c.GetNode(ctx, c.name, "w1"))(t).Report.Agent, name)
		}
	}
}

func TestARequestWithABadSignatureLeavesNothing(t *testing.T) {
	c := onOwn(t).generic()
	issued := serials(c.host("a", ""), c.host("a", ""), c.host("a", ""))
	key := newKey(t)
	request := must(pki.ParseCSR([]byte(csrFor(t, key, "DNS=a.db.example.com"))))(t)
	request.DER[len(request.DER)-1] ^= 1
	refused(c.send("POST ~/sign/db", string(request.DER)))(t, "csr_signature_invalid")

	inOrder(t, "current", c.inventory(openapi.ListCertificatesParams{State: openapi.CertificateStateCurrent}), issued[2])
	issued = append(issued, must(c.askWith(key, "db", "", "DNS=b.db.example.com"))(t).Serial)
	refused(c.askWith(key, "db", "", "DNS=c.db.example.com"))(t, "key_in_use")
	sameSet(t, "stored", c.inventory(openapi.ListCertificatesParams{}), issued...)
}

func TestARequestFailsCleanlyWhereverItsConnectionIsLost(t *testing.T) {
	c := onOwn(t).generic()
	database := must(pgx.Connect(ctx, c.service.Storage.DatabaseURL))(t)
	defer database.Close(ctx)
	must(database.Exec(ctx, "CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(1); RETURN NULL; END'"))(t)
	issued := serials(c.host("a", ""), c.host("a", ""), c.host("a", ""))
	for _, point := range []struct{ table, timing string }{{"keys", "IMMEDIATE"}, {"certificates", "IMMEDIATE"}, {"certificates", "DEFERRED"}} {
		must(database.Exec(ctx, fmt.Sprintf("CREATE CONSTRAINT TRIGGER die AFTER INSERT ON %s DEFERRABLE INITIALLY %s FOR EACH ROW EXECUTE FUNCTION die()", point.table, point.timing)))(t)
		refused(c.ask("db", "", "DNS=a.db.example.com"))(t, "unavailable")
		must(database.Exec(ctx, "DROP TRIGGER die ON "+point.table))(t)
		inOrder(t, "current", c.inventory(openapi.ListCertificatesParams{State: openapi.CertificateStateCurrent}), issued[len(issued)-1])
		issued = append(issued, c.host("a", "").serial)
	}
	sameSet(t, "stored", c.inventory(openapi.ListCertificatesParams{}), issued...)
}

func TestOneRefusalNeverFailsItsBatch(t *testing.T) {
	c := onShared(t).generic()
	taken := c.host("first", "")
	results, errs := together(60, func(i int) (*openapi.SignResult, error) {
		key := taken.key
		if i%3 != 0 {
			key = newKey(t)
		}
		return c.askWith(key, "db", "", fmt.Sprintf("DNS=h%d.db.example.com", i))
	})
	issued := serials(taken)
	for i, err := range errs {
		if i%3 == 0 {
			refused(err)(t, "key_in_use")
		} else {
			issued = append(issued, must(results[i], err)(t).Serial)
		}
	}
	sameSet(t, "stored", c.viaPeer().inventory(openapi.ListCertificatesParams{}), issued...)
}

func TestRequestsShareCommitsAndNoCertificateLeavesWithoutItsRow(t *testing.T) {
	c := onOwn(t).generic()
	database := must(pgx.Connect(ctx, c.service.Storage.DatabaseURL))(t)
	defer database.Close(ctx)
	// Commits become slow enough for requests to queue, and the database rejects one holder's row.
	must(database.Exec(ctx, `
		CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.2); RETURN NULL; END';
		CREATE TRIGGER slow AFTER INSERT ON certificates EXECUTE FUNCTION slow();
		ALTER TABLE certificates ADD CHECK (holder <> 'h20.db.example.com')`))(t)

	const requests, rejected = 40, 20
	results, errs := together(requests, func(i int) (*openapi.SignResult, error) {
		return c.service.Admin.Sign(ctx, c.name, "db", openapi.SignRequest{CSR: csrFor(t, newKey(t), fmt.Sprintf("DNS=h%d.db.example.com", i))})
	})
	var issued []string
	for i, err := range errs {
		if i == rejected {
			refused(err)(t, "internal")
		} else {
			issued = append(issued, must(results[i], err)(t).Serial)
		}
	}
	sameSet(t, "stored", c.inventory(openapi.ListCertificatesParams{}), issued...)
	seen := c.scrape()
	equal(t, "issued", seen.value("certificates_issued_total"), requests-1)
	equal(t, "some commit was shared", seen.value("commit_batch_size_count") < seen.value("commit_batch_size_sum"), true)
}
