package service

import (
	"encoding/json"
	"os"
	"testing"
	"time"

	"caserver/internal/servertest"
	"caserver/openapi"
)

// The files are a backup by the program of schema 1, and what that program listed for cluster prod.
func TestABackupOfSchema1OpensWhole(t *testing.T) {
	t.Parallel()
	var before openapi.CertificateList
	succeed(t, json.Unmarshal(must(os.ReadFile("testdata/schema1/certificates.json"))(t), &before))
	service := servertest.Restore(t, "testdata/schema1/backup", "testdata/schema1/master.key", before.Items[0].IssuedAt.Add(time.Minute))
	c := (&cluster{t: t, service: service, name: "prod"}).admin()
	equal(t, "the records", must(c.ListCertificates(ctx, openapi.ListCertificatesParams{Cluster: c.name}))(t).Items, before.Items)

	issued := each(before.Items, func(r openapi.Certificate) string { return r.Serial })
	check := func() {
		c.checkSearches(issued, 3, []openapi.ListCertificatesParams{
			{Cluster: c.name}, {CA: "etcd"}, {Holder: "w1"}, {Name: "192.0.2.21"}, {Name: "192.0.2.22"}, {Name: "kubernetes"},
		}...)
	}
	check()
	equal(t, "revoked under etcd", len(c.crl("etcd").RevokedCertificateEntries), 1)

	service.Advance(day)
	issued = append(issued, c.issue("kubelet-serving", "w1").serial)
	must(c.RevokeCertificate(ctx, issued[len(issued)-2], openapi.RevokeRequest{}))(t)
	check()
}
