package store

import (
	"bytes"
	"context"
	"slices"
	"time"

	"caserver/internal/ca"

	"github.com/jackc/pgx/v5"
)

// maxNamedHolders is the most holders without a node that Evidence names.
const maxNamedHolders = 100

// Evidence is what is known about who trusts and uses a CA's generations.
type Evidence struct {
	Nodes []*ca.NodeStatus
	// Others counts, by generation ID, the current certificates of holders that are not nodes.
	Others map[int64]int
	// Unrenewed are the first of those that the active key did not sign.
	Unrenewed []ca.Holder
}

// Evidence gathers the evidence about a CA. That of the system cluster's comes from every node that ever reported.
func (r *Reader) Evidence(ctx context.Context, c *ca.Cluster, authority *ca.CA) (*ca.Evidence, error) {
	return r.evidence(ctx, c, authority, false)
}

// EvidenceForReplacement is Evidence as it would be if the active key had just been replaced.
func (r *Reader) EvidenceForReplacement(ctx context.Context, c *ca.Cluster, authority *ca.CA) (*ca.Evidence, error) {
	return r.evidence(ctx, c, authority, true)
}

// UnwatchedHolders counts the holders of a CA's valid certificates that no rotation waits for, and names the first.
func (r *Reader) UnwatchedHolders(ctx context.Context, c *ca.Cluster, authority *ca.CA) (named []ca.Holder, count int, err error) {
	named, err = all(ctx, r, func(row pgx.CollectableRow) (s ca.Holder, err error) {
		err = row.Scan(&s.Name, &s.Profile, &count)
		return s, err
	}, `
		SELECT holder, profile, count(*) OVER () FROM holders
		WHERE cluster_id = $1 AND profile = ANY($2) AND generation_id = ANY($3) AND not_after > $4 ORDER BY holder LIMIT $5`,
		c.ID, ca.Unwatched, authority.Lineage(authority.Trusted()...), r.store.Now(), maxNamedHolders)
	return named, count, err
}

func (r *Reader) evidence(ctx context.Context, c *ca.Cluster, authority *ca.CA, replaced bool) (*ca.Evidence, error) {
	fingerprints, profiles, generations := []string{}, []string{}, authority.Lineage(authority.Generations...)
	for _, g := range authority.Generations {
		fingerprints = append(fingerprints, g.Fingerprint())
	}
	roles := []string{}
	for _, p := range c.Profiles {
		if p.CA == authority.Name && p.ForNodes() && !slices.Contains(ca.Unwatched, p.Name) {
			profiles, roles = append(profiles, p.Name), append(roles, p.Roles...)
		}
	}
	current := []int64{}
	if active, err := authority.Active(); err == nil && !replaced {
		current = authority.Lineage(active)
	}
	e := &ca.Evidence{Others: map[int64]int{}}
	byID := map[int64]*ca.NodeStatus{}
	scanNodes := func(rows pgx.Rows) error {
		var id int64
		var at *time.Time
		var n ca.NodeStatus
		var reported []string
		var serials [][]byte
		_, err := pgx.ForEachRow(rows, []any{&id, &n.Name, &n.Imported, &n.Roles, &at, &n.Trusts, &n.SigningKeyID, &n.Problem, &reported, &serials, &n.HasAgent, &n.Programs}, func() error {
			node := n
			n.Programs = nil
			node.ReportedAt = utc(at)
			node.Trusts = slices.DeleteFunc(node.Trusts, func(f string) bool { return !slices.Contains(fingerprints, f) })
			for i, profile := range reported {
				if slices.Contains(profiles, profile) {
					node.Leaves = append(node.Leaves, ca.Leaf{Profile: profile, Reported: serials[i]})
				}
			}
			e.Nodes, byID[id] = append(e.Nodes, &node), &node
			return nil
		})
		return err
	}

	var batch pgx.Batch
	switch {
	case c.Name == ca.SystemCluster && len(authority.Generations) == 1 && !replaced:
		// The whole fleet's reports say nothing about a CA that was never rotated.
	case c.Name == ca.SystemCluster:
		// No node holds a certificate of this CA, so only what each trusts is read.
		batch.Queue(`
			SELECT n.id, k.name || '/' || n.name, false, NULL::text[], r.reported_at, ARRAY(SELECT f FROM unnest($1::text[]) f WHERE f = ANY(r.trusts)), '',
				coalesce(r.problems[1], ''), NULL::text[], NULL::bytea[], r.agent <> '', NULL::jsonb
			FROM reports r JOIN nodes n ON n.id = r.node_id JOIN clusters k ON k.id = n.cluster_id`, fingerprints).Query(scanNodes)
	default:
		const report = "n.imported, n.roles, r.reported_at, r.trusts, coalesce(r.signing_key_id, ''), coalesce(r.problems[1], ''), r.profiles, r.serials, " +
			"coalesce(r.agent <> '', false), r.programs"
		if authority.Name == ca.ServiceAccount {
			roles = ca.ServiceAccountRoles
		}
		batch.Queue("SELECT n.id, n.name, "+report+` FROM nodes n LEFT JOIN LATERAL (SELECT * FROM reports WHERE node_id = n.id LIMIT 1) r ON true
			WHERE n.cluster_id = $1 AND NOT n.revoked AND ($2 OR n.roles && $3)`, c.ID, authority.Name == ca.NodeCA, roles).Query(scanNodes)
	}
	// A certificate counts as a node's only while the profile takes its names from nodes, and the node has its role.
	held := func(ofProfile string) string {
		return " FROM holders h WHERE cluster_id = $1 AND ca = $2 AND generation_id = ANY($3) AND not_after > $4 AND profile <> ALL($5) AND profile " + ofProfile + "($6)"
	}
	ofNodes, ofOthers := held("= ANY"), held("<> ALL")
	args := []any{c.ID, authority.Name, generations, r.store.Now(), ca.Unwatched, profiles}
	batch.Queue("SELECT coalesce(node_id, 0), holder, h.profile, generation_id, serial, lagging, coalesce((SELECT generation_id FROM certificates WHERE serial = h.lagging), 0)"+ofNodes, args...).Query(func(rows pgx.Rows) error {
		var nodeID, issued, lagged int64
		var holder, profile string
		var serial, lagging []byte
		_, err := pgx.ForEachRow(rows, []any{&nodeID, &holder, &profile, &issued, &serial, &lagging, &lagged}, func() error {
			n := byID[nodeID]
			if p, _ := c.Profile(profile); n == nil || !p.Serves(&ca.Node{Roles: n.Roles}) {
				if e.Others[issued]++; !slices.Contains(current, issued) && len(e.Unrenewed) < maxNamedHolders {
					e.Unrenewed = append(e.Unrenewed, ca.Holder{Name: holder, Profile: profile})
				}
				return nil
			}
			i := slices.IndexFunc(n.Leaves, func(l ca.Leaf) bool { return l.Profile == profile })
			if i < 0 {
				i, n.Leaves = len(n.Leaves), append(n.Leaves, ca.Leaf{Profile: profile})
			}
			leaf := &n.Leaves[i]
			if leaf.Issued = issued; bytes.Equal(leaf.Reported, serial) {
				leaf.InUse = issued
			} else if leaf.Reported != nil && bytes.Equal(leaf.Reported, lagging) {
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
	if authority.Rotation.Running() || replaced {
		batch.Queue("SELECT holder, h.profile"+ofOthers+" AND generation_id <> ALL($7) ORDER BY holder LIMIT $8", append(args, current, maxNamedHolders)...).Query(func(rows pgx.Rows) (err error) {
			e.Unrenewed, err = pgx.AppendRows(e.Unrenewed, rows, pgx.RowToStructByPos[ca.Holder])
			return err
		})
	}
	return e, r.send(ctx, &batch)
}
