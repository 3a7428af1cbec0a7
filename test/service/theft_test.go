package service

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/pgtest"
	"caserver/internal/pki"
	"caserver/internal/server"
	"caserver/internal/servertest"
	"caserver/internal/signer"
	"caserver/openapi"
)

// A theft is a running cluster, and someone who is about to steal from it.
type theft struct {
	*cluster
	*thief
	fleet map[string]*machine
}

// thefts has a case for each row of the manual's table. Each steals, has the thief take all it can, and applies
// the row's cure.
var thefts = map[string]func(*theft){
	"an enrolment token that its node has used": func(s *theft) {
		token := s.enrolment("cp1")
		identity := s.as(token).issue("node", "")
		s.takeToken(token)
		s.plunder()
		equal(s.t, "what the token gave", s.haul(), 1)
		must(s.asShowing(token, identity).DeleteToken(ctx, token.ID, openapi.DeleteTokenParams{}))(s.t)
	},
	"an unused enrolment token":    stolenToken(openapi.TokenSpec{Role: openapi.RoleEnroll, Node: "cp1"}),
	"a group's enrolment token":    stolenToken(openapi.TokenSpec{Role: openapi.RoleEnroll, Roles: worker, Names: []string{"pool-*"}}),
	"a `signer` token":             stolenToken(openapi.TokenSpec{Role: openapi.RoleSigner, Profiles: []string{"kubelet", "etcd-client"}}),
	"a `kube-signer` token":        stolenToken(openapi.TokenSpec{Role: openapi.RoleKubeSigner}),
	"an `operator` token":          stolenToken(openapi.TokenSpec{Role: openapi.RoleOperator, TTL: "1h"}),
	"an `admin` token":             stolenToken(openapi.TokenSpec{Role: openapi.RoleAdmin}),
	"the key of a node or kubelet": stolenKeys,

	"a worker":     stolenMachine("w1"),
	"an etcd node": stolenMachine("e1"),
	"a control-plane node": func(s *theft) {
		stolenMachine("cp1")(s)
		s.replaceCAs()
	},

	"a backup":                     stolenBackup,
	"a copy of the database":       stolenCopy,
	"write access to the database": stolenWriteAccess,
	"the master key":               stolenMasterKey,
	"the master key and a database or backup of its time": stolenCAKeys,
	"the server's machine, or the data directory of a private Postgres": func(s *theft) {
		stolenWriteAccess(s)
		stolenCAKeys(s)
	},
}

func TestEveryTheftInTheManualHasACureThatWorks(t *testing.T) {
	t.Parallel()
	_, table, _ := strings.Cut(string(must(os.ReadFile("../../docs/security.md"))(t)), "| Stolen |")
	table, _, _ = strings.Cut(table, "\n\n")
	rows := each(regexp.MustCompile(`(?m)^\| (.*?) \|`).FindAllStringSubmatch(table, -1), func(match []string) string { return match[1] })
	sameSet(t, "the table's rows", rows, slices.Collect(maps.Keys(thefts))...)

	for row, stealAndCure := range thefts {
		t.Run(row, func(t *testing.T) {
			c := onOwn(t).withPeer().kubernetes()
			c.addNode("cp2", member, "192.0.2.11")
			c.addNode("e1", []string{openapi.Etcd}, "192.0.2.12")
			s := &theft{cluster: c, thief: newThief(c), fleet: map[string]*machine{}}
			s.bootAll()
			stealAndCure(s)
			s.checkOut()
			// Bringing the honest machines back must not bring the thief back.
			s.bootAll()
			s.checkOut()
		})
	}
}

func (s *theft) bootAll() {
	for _, node := range []string{"cp1", "cp2", "e1", "w1", "w2"} {
		must(s.ReadmitNode(ctx, s.name, node))(s.t)
		s.fleet[node] = s.boot(node)
	}
}

// plunderSome fails unless there was something to take, since a cure would then prove nothing.
func (s *theft) plunderSome() {
	before := s.haul()
	if s.plunder(); s.haul() == before {
		s.t.Fatal("the thief got nothing")
	}
}

// heed does what a revocation's warnings say about the service-account key.
func (s *theft) heed(result *openapi.Revocation) {
	if strings.Contains(strings.Join(result.Warnings, " "), "caserver service-account rotate") {
		must(s.StartRotation(ctx, s.name, "service-account", openapi.RotationSpec{KeyType: openapi.KeyTypeP256}))(s.t)
		s.finish(s.cluster, "service-account")
	}
}

// finish forces rotations to their end. The thief tries again between the steps.
func (s *theft) finish(c *cluster, cas ...string) {
	eventually(s.t, "the rotations are done", func() bool {
		s.plunder()
		done := true
		for _, ca := range cas {
			if must(c.GetRotation(ctx, c.name, ca))(s.t).Phase != openapi.PhaseDone {
				// The service may have taken the step first.
				_, err := c.AdvanceRotation(ctx, c.name, ca, openapi.Advance{Force: true})
				isRefusal(s.t, err)
				done = false
			}
		}
		return done
	})
}

func (s *theft) replaceCAs() {
	must(s.StartClusterRotation(ctx, s.name, openapi.ClusterRotationSpec{Compromised: true, Acknowledge: true, KeyType: openapi.KeyTypeP256}))(s.t)
	s.finish(s.cluster, "kubernetes", "etcd", "front-proxy", "node", "service-account")
	// The rotation has ended the honest kube-signer's token too.
	s.signer = s.asRole(openapi.RoleKubeSigner)
}

func stolenToken(spec openapi.TokenSpec) func(*theft) {
	return func(s *theft) {
		if spec.Role != openapi.RoleAdmin {
			spec.Cluster = s.name
		}
		token := must(s.CreateToken(ctx, spec))(s.t)
		s.takeToken(token)
		s.plunderSome()
		s.heed(must(s.DeleteToken(ctx, token.ID, openapi.DeleteTokenParams{Compromised: true}))(s.t))
	}
}

func stolenKeys(s *theft) {
	for node, profile := range map[string]string{"cp1": "node", "w1": "kubelet"} {
		stolen := s.fleet[node].leaves[profile]
		s.takeLeaf(stolen, profile)
		s.plunderSome()
		s.heed(must(s.Revoke(ctx, openapi.RevokeSelection{Key: stolen.pem(), Reason: "keyCompromise"}))(s.t))
	}
}

func stolenMachine(node string) func(*theft) {
	return func(s *theft) {
		s.takeMachine(s.fleet[node])
		s.plunderSome()
		must(s.RevokeNode(ctx, s.name, node, openapi.RevokeRequest{Reason: "keyCompromise"}))(s.t)
	}
}

func (s *theft) write(content []byte) string {
	path := filepath.Join(s.t.TempDir(), "file")
	succeed(s.t, os.WriteFile(path, content, 0o600))
	return path
}

func (s *theft) backup() []byte {
	var backup bytes.Buffer
	must(server.Backup(ctx, s.service.Storage, &backup))(s.t)
	return backup.Bytes()
}

func (s *theft) masterKey() []byte { return must(os.ReadFile(s.service.Storage.MasterKeyFile))(s.t) }

func (s *theft) opens(backup, masterKey []byte) bool {
	_, err := server.Restore(ctx, server.Storage{DatabaseURL: pgtest.URL(s.t), MasterKeyFile: s.write(masterKey)}, bytes.NewReader(backup), true)
	return err == nil
}

// rotateMasterKey ends with the old key deleted.
func (s *theft) rotateMasterKey() {
	path, fresh := s.service.Storage.MasterKeyFile, signer.NewMasterKey()
	succeed(s.t, os.Rename(s.write(slices.Concat(fresh, s.masterKey())), path))
	must(server.RotateMasterKey(ctx, s.service.Storage, time.Minute))(s.t)
	succeed(s.t, os.Rename(s.write(fresh), path))
}

func stolenBackup(s *theft) {
	backup := s.backup()
	equal(s.t, "has a name in it", bytes.Contains(backup, []byte("k8s.example.com")), false)
	equal(s.t, "opens under another key", s.opens(backup, signer.NewMasterKey()), false)
	equal(s.t, "opens under the master key", s.opens(backup, s.masterKey()), true)
}

func stolenCopy(s *theft) {
	db, backup := s.database(), s.backup()
	var id string
	var secret []byte
	must(pgx.ForEachRow(must(db.Query(ctx, "SELECT id, secret_hash FROM tokens"))(s.t), []any{&id, &secret}, func() error {
		s.takeToken(&openapi.Token{Token: "cas_" + id + "_" + hex.EncodeToString(secret)[:26]})
		return nil
	}))(s.t)
	for _, sealed := range must(pgx.CollectRows(must(db.Query(ctx, "SELECT sealed_key FROM generations"))(s.t), pgx.RowTo[[]byte]))(s.t) {
		if _, err := pki.ParsePrivateKey(pki.Encode("PRIVATE KEY", sealed)); err == nil {
			s.t.Error("the database has an open key")
		}
	}
	s.rotateMasterKey()
	equal(s.t, "what was sealed before opens under the new key", s.opens(backup, s.masterKey()), false)
}

func stolenMasterKey(s *theft) {
	// The thief can make a backup like this one.
	stolen, forged := s.masterKey(), s.backup()
	equal(s.t, "the forgery is accepted", s.opens(forged, s.masterKey()), true)
	s.rotateMasterKey()
	equal(s.t, "the forgery is accepted after the cure", s.opens(forged, s.masterKey()), false)
	equal(s.t, "the thief opens the new backup", s.opens(s.backup(), stolen), false)
}

// restored runs a service on a backup, and returns the same cluster there.
func (s *theft) restored(backup []byte) *cluster {
	service := servertest.Restore(s.t, s.write(backup), s.write(s.masterKey()), s.service.Now())
	return (&cluster{t: s.t, name: s.name, service: service}).admin()
}

func stolenWriteAccess(s *theft) {
	earlier, db := s.backup(), s.database()
	const id = "aaaaaaaaaaaa"
	secret := "cas_" + id + "_" + strings.Repeat("a", 26)
	hash := sha256.Sum256([]byte("token\x00" + secret))
	must(db.Exec(ctx, "INSERT INTO tokens (id, secret_hash, role, scope, created_by, created_at) VALUES ($1, $2, 'admin', '{}', '', now())", id, hash[:]))(s.t)
	s.takeToken(&openapi.Token{Token: secret})
	s.plunderSome()

	s.cluster = s.restored(earlier).withPeer()
	s.moveTo(s.cluster)
	s.replaceCAs()
}

// stolenCAKeys has the thief run a copy of the service.
func stolenCAKeys(s *theft) {
	copied := newThief(s.restored(s.backup()))
	copied.clients = []*cluster{copied.owner}
	copied.plunder()
	copied.moveTo(s.cluster)
	s.clients, s.leaves, s.accountKeys = append(s.clients, copied.clients...), append(s.leaves, copied.leaves...), append(s.accountKeys, copied.accountKeys...)
	equal(s.t, "the forgeries are good", s.trusts(copied.leaves[0], s.bundle("kubernetes")...), true)
	system := s.named("system")
	serving := system.bundle("serving")[0]

	s.rotateMasterKey()
	s.replaceCAs()
	must(system.StartRotation(ctx, system.name, "serving", openapi.RotationSpec{Compromised: true, Acknowledge: true}))(s.t)
	system.force("serving")
	for _, replica := range []*servertest.Service{s.service, s.peer} {
		replica.Restart()
	}
	// Clients need the new trust.pem from here on.
	s.cluster = s.admin()
	s.moveTo(s.cluster)
	system = s.named("system")
	s.finish(system, "serving")
	equal(s.t, "trust.pem has the stolen CA", slices.ContainsFunc(certificates(s.t, must(s.GetTrust(ctx, openapi.GetTrustParams{}))(s.t)), serving.Equal), false)
}
