package store

import (
	"context"
	"strings"
	"time"

	"caserver/internal/ca"

	"github.com/jackc/pgx/v5"
)

const insertEvent = "INSERT INTO audit (at, cluster_id, actor, source, action, target, detail) VALUES ($1, $2, $3, $4, $5, $6, $7)"

func eventRow(at time.Time, clusterID int64, by ca.Actor, action, target, detail string) []any {
	fit := func(text string, maxBytes int) string {
		if len(text) > maxBytes {
			text = text[:maxBytes] + "…"
		}
		return strings.ReplaceAll(strings.ToValidUTF8(text, ""), "\x00", "")
	}
	return []any{at, orNull(clusterID), by.Name, by.Source, action, fit(target, 1100), fit(detail, 4000)}
}

// RecordRefusal adds an event that belongs to no change, under the named cluster if there is one.
func (s *Store) RecordRefusal(ctx context.Context, by ca.Actor, cluster, target, detail string) error {
	var clusterID int64
	if cluster != "" {
		if c, err := s.Cluster(ctx, cluster); err == nil {
			clusterID = c.ID
		}
	}
	_, err := s.exec(ctx, insertEvent, eventRow(s.Now(), clusterID, by, "request.refuse", target, detail)...)
	return err
}

// An AuditFilter narrows the audit trail. Zero fields match anything.
type AuditFilter struct {
	// Cluster also matches deleted clusters of that name; ClusterID does not.
	Cluster       string
	ClusterID     int64
	Actor, Action string
	Since, Until  time.Time
}

// Audit searches the trail, newest first. A certificate's own row is the record of its issue.
func (r *Reader) Audit(ctx context.Context, f AuditFilter, page ca.Page) ([]ca.AuditEvent, string, error) {
	q, err := newSearch(page)
	if err != nil {
		return nil, "", err
	}
	clusters := []int64{f.ClusterID}
	if f.Cluster != "" && f.ClusterID == 0 {
		if clusters, err = all(ctx, r, pgx.RowTo[int64], "SELECT id FROM clusters WHERE name = $1", f.Cluster); err != nil {
			return nil, "", err
		} else if len(clusters) == 0 {
			return nil, "", ca.NoCluster(f.Cluster)
		}
	}
	if len(clusters) == 1 {
		filter(q, "cluster_id = @cluster", "cluster", clusters[0])
	} else {
		q.args["clusters"] = clusters
		q.where("cluster_id = ANY(@clusters)")
	}
	filter(q, "actor = @actor", "actor", f.Actor)
	filter(q, "at >= @since", "since", f.Since)
	filter(q, "at < @until", "until", f.Until)
	q.resume("at <= @time AND (at, key) < (@time, @key)")
	const order = " ORDER BY at DESC, key DESC LIMIT @limit"
	const events = "SELECT at, int8send(id) AS key, cluster_id, actor, source, action, target, detail FROM audit"
	const issues = `
		SELECT issued_at AS at, serial AS key, cluster_id, actor, source,
			CASE WHEN imported THEN 'certificate.import' ELSE 'certificate.issue' END AS action, encode(serial, 'hex') AS target,
			concat('profile ', profile, ', holder ', holder, ', class ' || nullif(class, ''), ', on behalf of ' || nullif(on_behalf_of, '')) AS detail
		FROM certificates`
	var sources []string
	switch f.Action {
	case "":
		sources = []string{events, issues}
	case "certificate.issue":
		sources = []string{issues + " WHERE NOT imported"}
	case "certificate.import":
		sources = []string{issues + " WHERE imported"}
	default:
		q.args["action"] = f.Action
		sources = []string{events + " WHERE action = @action"}
	}
	for i, source := range sources {
		sources[i] = "(SELECT * FROM (" + source + ") e" + q.clause() + order + ")"
	}
	type event struct {
		ca.AuditEvent
		key []byte
	}
	found, err := all(ctx, r, func(row pgx.CollectableRow) (e event, err error) {
		err = row.Scan(&e.Time, &e.key, &e.Cluster, &e.Actor, &e.Source, &e.Action, &e.Target, &e.Detail)
		e.Time = e.Time.UTC()
		return e, err
	}, "SELECT at, key, coalesce((SELECT name FROM clusters WHERE id = cluster_id), ''), actor, source, action, target, detail FROM ("+
		strings.Join(sources, " UNION ALL ")+") e"+order, q.arguments()...)
	found, cursor := endPage(q, found, func(e event) position { return position{e.Time, e.key} })
	items := make([]ca.AuditEvent, len(found))
	for i, e := range found {
		items[i] = e.AuditEvent
	}
	return items, cursor, err
}
