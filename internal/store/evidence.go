package store

import (
	"bytes"
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"caserver/internal/policy"
)

// NamedHolders is the most holders without a node that Evidence names.
const NamedHolders = 100

// Evidence is what is known about who trusts and uses a CA's generations.
type Evidence struct {
	Nodes []*Witness
	// Others counts, by generation ID, the current certificates of holders that are not nodes.
	Others map[int64]int
	// Stragglers are the first of those that the active key did not sign.
	Stragglers []Straggler
}

// A Witness is a node that is not cut off, with its report.
type Witness struct {
	Name  string
	Roles []string
	// Imported says that the node may use certificates that are not on record.
	Imported bool
	// ReportedAt is zero if the node never reported.
	ReportedAt   time.Time
	Trusts       []string
	SigningKeyID string
	Problem      string
	// Resident says that an agent stays running on the node.
	Resident bool
	Programs []Program
	Leaves   []Leaf
}

// A Leaf is a profile of the CA that a node holds or reports an unexpired certificate for.
type Leaf struct {
	Profile string
	// Issued is the generation ID of the newest certificate, or zero if none is on record.
	Issued int64
	// Reported says that the report names a certificate. InUse is its generation ID, or zero if it is not on record.
	Reported bool
	InUse    int64

	serial []byte
}

// A Straggler is a certificate without a node.
type Straggler struct{ Holder, Profile string }

// Evidence gathers the evidence about a CA. That of the system cluster's comes from every node that ever reported.
func (r *Reader) Evidence(ctx context.Context, c *Cluster, ca *CA) (*Evidence, error) {
	return r.evidence(ctx, c, ca, false)
}

// EvidenceForReplacement is Evidence as it would be if the active key had just been replaced.
func (r *Reader) EvidenceForReplacement(ctx context.Context, c *Cluster, ca *CA) (*Evidence, error) {
	return r.evidence(ctx, c, ca, true)
}

// UnwatchedHolders counts the holders of a CA's valid certificates that no rotation waits for, and names the first.
func (r *Reader) UnwatchedHolders(ctx context.Context, c *Cluster, ca *CA) (named []Straggler, count int, err error) {
	named, err = all(ctx, r, func(row pgx.CollectableRow) (s Straggler, err error) {
		err = row.Scan(&s.Holder, &s.Profile, &count)
		return s, err
	}, `
		SELECT holder, profile, count(*) OVER () FROM holders
		WHERE cluster_id = $1 AND profile = ANY($2) AND generation_id = ANY($3) AND not_after > $4 ORDER BY holder LIMIT $5`,
		c.ID, policy.Unwatched, ca.Lineage(ca.Trusted()...), r.store.Now(), NamedHolders)
	return named, count, err
}

func (r *Reader) evidence(ctx context.Context, c *Cluster, ca *CA, replaced bool) (*Evidence, error) {
	fingerprints, profiles, generations := []string{}, []string{}, ca.Lineage(ca.Generations...)
	for _, g := range ca.Generations {
		fingerprints = append(fingerprints, g.Fingerprint())
	}
	roles := []string{}
	for _, p := range c.Profiles {
		if p.CA == ca.Name && p.ForNodes() && !slices.Contains(policy.Unwatched, p.Name) {
			profiles, roles = append(profiles, p.Name), append(roles, p.Roles...)
		}
	}
	current := []int64{}
	if active, err := ca.Active(); err == nil && !replaced {
		current = ca.Lineage(active)
	}
	e := &Evidence{Others: map[int64]int{}}
	byID := map[int64]*Witness{}
	scanWitnesses := func(rows pgx.Rows) error {
		var id int64
		var at *time.Time
		var w Witness
		var reported []string
		var serials [][]byte
		_, err := pgx.ForEachRow(rows, []any{&id, &w.Name, &w.Imported, &w.Roles, &at, &w.Trusts, &w.SigningKeyID, &w.Problem, &reported, &serials, &w.Resident, &w.Programs}, func() error {
			node := w
			w.Programs = nil
			node.ReportedAt = utc(at)
			node.Trusts = slices.DeleteFunc(node.Trusts, func(f string) bool { return !slices.Contains(fingerprints, f) })
			for i, profile := range reported {
				if slices.Contains(profiles, profile) {
					node.Leaves = append(node.Leaves, Leaf{Profile: profile, Reported: true, serial: serials[i]})
				}
			}
			e.Nodes, byID[id] = append(e.Nodes, &node), &node
			return nil
		})
		return err
	}

	var batch pgx.Batch
	switch {
	case c.Name == policy.SystemCluster && len(ca.Generations) == 1 && !replaced:
		// The whole fleet's reports say nothing about a CA that was never rotated.
	case c.Name == policy.SystemCluster:
		// No node holds a certificate of this CA, so only what each trusts is read.
		batch.Queue(`
			SELECT n.id, k.name || '/' || n.name, false, NULL::text[], r.reported_at, ARRAY(SELECT f FROM unnest($1::text[]) f WHERE f = ANY(r.trusts)), '',
				coalesce(r.problems[1], ''), NULL::text[], NULL::bytea[], r.agent <> '', NULL::jsonb
			FROM reports r JOIN nodes n ON n.id = r.node_id JOIN clusters k ON k.id = n.cluster_id`, fingerprints).Query(scanWitnesses)
	default:
		const report = "n.imported, n.roles, r.reported_at, r.trusts, coalesce(r.signing_key_id, ''), coalesce(r.problems[1], ''), r.profiles, r.serials, " +
			"coalesce(r.agent <> '', false), r.programs"
		if ca.Name == policy.ServiceAccount {
			roles = policy.ServiceAccountRoles
		}
		batch.Queue("SELECT n.id, n.name, "+report+` FROM nodes n LEFT JOIN LATERAL (SELECT * FROM reports WHERE node_id = n.id LIMIT 1) r ON true
			WHERE n.cluster_id = $1 AND NOT n.cut_off AND ($2 OR n.roles && $3)`, c.ID, ca.Name == policy.NodeCA, roles).Query(scanWitnesses)
	}
	// A certificate counts as a node's only while the profile takes its names from nodes, and the node has its role.
	// Going kind by kind, no query reads another CA's certificates, or those that another query reads.
	held := func(ofProfile string) string {
		return " FROM (" + newest.kinds("t.cluster_id = $1") + `) k, LATERAL (SELECT * FROM holders WHERE cluster_id = $1 AND kind = k.kind OFFSET 0) h
			WHERE k.ca = $2 AND generation_id = ANY($3) AND not_after > $4 AND k.profile <> ALL($5) AND k.profile ` + ofProfile + "($6)"
	}
	ofNodes, ofOthers := held("= ANY"), held("<> ALL")
	args := []any{c.ID, ca.Name, generations, r.store.Now(), policy.Unwatched, profiles}
	batch.Queue("SELECT coalesce(node_id, 0), holder, h.profile, generation_id, serial, lagging, coalesce((SELECT generation_id FROM certificates WHERE serial = h.lagging), 0)"+ofNodes, args...).Query(func(rows pgx.Rows) error {
		var nodeID, issued, lagged int64
		var holder, profile string
		var serial, lagging []byte
		_, err := pgx.ForEachRow(rows, []any{&nodeID, &holder, &profile, &issued, &serial, &lagging, &lagged}, func() error {
			w := byID[nodeID]
			if p, _ := c.Profile(profile); w == nil || !p.Serves(&policy.Node{Roles: w.Roles}) {
				if e.Others[issued]++; !slices.Contains(current, issued) && len(e.Stragglers) < NamedHolders {
					e.Stragglers = append(e.Stragglers, Straggler{holder, profile})
				}
				return nil
			}
			i := slices.IndexFunc(w.Leaves, func(l Leaf) bool { return l.Profile == profile })
			if i < 0 {
				i, w.Leaves = len(w.Leaves), append(w.Leaves, Leaf{Profile: profile})
			}
			leaf := &w.Leaves[i]
			if leaf.Issued = issued; bytes.Equal(leaf.serial, serial) {
				leaf.InUse = issued
			} else if leaf.Reported && bytes.Equal(leaf.serial, lagging) {
				leaf.InUse = lagged
			}
			return nil
		})
		return err
	})
	batch.Queue("SELECT generation_id, count(*)"+ofOthers+" GROUP BY 1", args...).Query(func(rows pgx.Rows) error {
		var id int64
		var count int
		_, err := pgx.ForEachRow(rows, []any{&id, &count}, func() error { e.Others[id] += count; return nil })
		return err
	})
	if ca.Rotation.Running() || replaced {
		batch.Queue("SELECT holder, h.profile"+ofOthers+" AND generation_id <> ALL($7) ORDER BY holder LIMIT $8", append(args, current, NamedHolders)...).Query(func(rows pgx.Rows) (err error) {
			e.Stragglers, err = pgx.AppendRows(e.Stragglers, rows, pgx.RowToStructByPos[Straggler])
			return err
		})
	}
	return e, r.send(ctx, &batch)
}
