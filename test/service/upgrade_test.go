package service

import (
	"encoding/json"
	"os"
	"testing"
	"time"

	"caserver/internal/servertest"
	"caserver/openapi"
)

// The folder has a backup by the released program, its master key, and the certificates of its cluster prod.
func TestABackupOfTheReleasedSchemaOpensWhole(t *testing.T) {
	t.Parallel()
	const dir = "testdata/schema3/"
	var before openapi.CertificateList
	succeed(t, json.Unmarshal(must(os.ReadFile(dir+"certificates.json"))(t), &before))
	service := servertest.Restore(t, dir+"backup", dir+"master.key", before.Items[0].IssuedAt.Add(time.Minute))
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
