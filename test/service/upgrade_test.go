package service

import (
	"encoding/json"
	"os"
	"testing"
	"time"

	"caserver/internal/servertest"
	"caserver/openapi"
)

// The folder of schema 1 has a backup by that program, and what it listed for cluster prod. Each later backup
// is of the same database, once the program of that schema had restored it.
func TestABackupOfAnEarlierSchemaOpensWhole(t *testing.T) {
	t.Parallel()
	for _, schema := range []string{"schema1", "schema2", "schema3"} {
		t.Run(schema, func(t *testing.T) { checkUpgrade(t, "testdata/"+schema+"/backup") })
	}
}

func checkUpgrade(t *testing.T, backup string) {
	var before openapi.CertificateList
	succeed(t, json.Unmarshal(must(os.ReadFile("testdata/schema1/certificates.json"))(t), &before))
	service := servertest.Restore(t, backup, "testdata/schema1/master.key", before.Items[0].IssuedAt.Add(time.Minute))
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
