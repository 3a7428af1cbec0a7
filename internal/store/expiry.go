package store

import (
	"context"
	"fmt"
	"time"

	"caserver/internal/ca"

	"github.com/jackc/pgx/v5"
)

// inUse selects the certificate that each holder uses: the one that its node reports, else its newest.
// The conditions and the order apply to each half, so that each can follow an index.
func inUse(conditions, order string) string {
	const columns = "cluster_id, profile, holder, serial, not_before, not_after, due_at"
	half := func(source string, lagging bool) string {
		return fmt.Sprintf("(SELECT %s, %t AS lagging FROM (%s) u %s AND profile <> ALL(@unwatched) %s)", columns, lagging, source, conditions, order)
	}
	return "(" + half("SELECT * FROM holders WHERE lagging IS NULL", false) + " UNION ALL " + half(`
		SELECT cluster_id, profile, holder, lagging AS serial, not_before, lagging_until AS not_after, due_at
		FROM holders WHERE lagging IS NOT NULL`, true) + " " + order + ") u "
}

func (r *Reader) expiries(ctx context.Context, q *search, order string) ([]ca.Expiry, error) {
	q.args["unwatched"] = ca.Unwatched
	return all(ctx, r, func(row pgx.CollectableRow) (e ca.Expiry, err error) {
		err = row.Scan(&e.Cluster, &e.Profile, &e.Holder, (*[]byte)(&e.Serial), &e.NotBefore, &e.NotAfter, &e.NotInstalled)
		e.NotBefore, e.NotAfter = e.NotBefore.UTC(), e.NotAfter.UTC()
		return e, err
	}, "SELECT (SELECT name FROM clusters WHERE id = cluster_id), profile, holder, serial, not_before, not_after, lagging FROM "+
		inUse(q.clause(), order+" LIMIT @limit")+order, q.arguments()...)
}

// Expiring lists the certificates in use that end within a time, or without one those that are due, soonest first.
func (r *Reader) Expiring(ctx context.Context, clusterID int64, within time.Duration, page ca.Page) ([]ca.Expiry, string, error) {
	q, err := newSearch(page)
	if err != nil {
		return nil, "", err
	}
	filter(q, "cluster_id = @cluster", "cluster", clusterID)
	if now := r.store.Now(); within == 0 {
		filter(q, "due_at <= @now", "now", now)
	} else {
		filter(q, "not_after <= @end", "end", now.Add(within))
	}
	return r.pageOfExpiries(ctx, q)
}

// Ending lists the certificates in use that end from one time until before another, soonest first. Either may be zero.
func (r *Reader) Ending(ctx context.Context, clusterID int64, from, until time.Time, page ca.Page) ([]ca.Expiry, string, error) {
	q, err := newSearch(page)
	if err != nil {
		return nil, "", err
	}
	q.ending(clusterID, from, until)
	return r.pageOfExpiries(ctx, q)
}

func (q *search) ending(clusterID int64, from, until time.Time) {
	filter(q, "cluster_id = @cluster", "cluster", clusterID)
	filter(q, "not_after >= @from", "from", from)
	filter(q, "not_after < @until", "until", until)
}

// A Slot counts the certificates in use that end in one step of time. Due is a part of Count.
type Slot struct {
	Start      time.Time
	Count, Due int
}

// Slots counts, in steps from a start, the certificates in use that have yet to end. It leaves out empty steps.
func (r *Reader) Slots(ctx context.Context, clusterID int64, start, until time.Time, step time.Duration) ([]Slot, error) {
	q, _ := newSearch(ca.Page{})
	q.ending(clusterID, r.store.Now(), until)
	q.args["start"], q.args["step"], q.args["unwatched"] = start, step, ca.Unwatched
	return all(ctx, r, pgx.RowToStructByPos[Slot],
		"SELECT date_bin(@step, not_after, @start::timestamptz), count(*), count(*) FILTER (WHERE due_at <= @from) FROM "+inUse(q.clause(), "")+"GROUP BY 1", q.arguments()...)
}

func (r *Reader) pageOfExpiries(ctx context.Context, q *search) ([]ca.Expiry, string, error) {
	q.resume("(not_after, serial) > (@time, @key)")
	items, err := r.expiries(ctx, q, "ORDER BY not_after, serial")
	items, cursor := endPage(q, items, func(e ca.Expiry) position { return position{e.NotAfter, e.Serial} })
	return items, cursor, err
}

// MostUrgent lists the certificates in use that fall due first.
func (r *Reader) MostUrgent(ctx context.Context, clusterID int64, limit int) ([]ca.Expiry, error) {
	q, _ := newSearch(ca.Page{})
	q.args["limit"] = limit
	filter(q, "cluster_id = @cluster", "cluster", clusterID)
	return r.expiries(ctx, q, "ORDER BY due_at")
}

// Tallies returns the totals by cluster ID, for one cluster or with zero for all.
func (r *Reader) Tallies(ctx context.Context, clusterID int64) (map[int64]ca.Tally, error) {
	q, _ := newSearch(ca.Page{})
	filter(q, "cluster_id = @cluster", "cluster", clusterID)
	now := r.store.Now()
	q.args["now"], q.args["silent"], q.args["unwatched"] = now, now.Add(-ca.SilentAfter), ca.Unwatched
	tallies := map[int64]ca.Tally{}
	_, err := all(ctx, r, func(row pgx.CollectableRow) (id int64, err error) {
		var t ca.Tally
		var oldest *time.Time
		err = row.Scan(&id, &t.InUse, &t.Due, &t.Expired, &t.Agents, &t.Silent, &t.Failing, &t.Pending, &oldest)
		t.OldestPending = utc(oldest)
		tallies[id] = t
		return id, err
	}, `
		SELECT cluster_id, coalesce(total, 0), coalesce(due, 0), coalesce(expired, 0), coalesce(agents, 0), coalesce(silent, 0),
			coalesce(failing, 0), coalesce(pending, 0), oldest
		FROM (SELECT cluster_id, count(*) AS total FROM holders `+q.clause()+` AND profile <> ALL(@unwatched) GROUP BY 1) h
		FULL JOIN (
			SELECT cluster_id, count(*) FILTER (WHERE not_after > @now) AS due, count(*) FILTER (WHERE not_after <= @now) AS expired
			FROM `+inUse(q.clause()+"AND due_at <= @now", "")+` GROUP BY 1) d USING (cluster_id)
		FULL JOIN (
			SELECT cluster_id, count(*) AS agents, count(*) FILTER (WHERE reported_at < @silent) AS silent,
				count(*) FILTER (WHERE reported_at >= @silent AND problems <> '{}') AS failing
			FROM reports `+q.clause()+` AND agent <> '' GROUP BY 1) a USING (cluster_id)
		FULL JOIN (
			SELECT cluster_id, count(*) AS pending, min(created_at) AS oldest
			FROM requests `+q.clause()+` AND state = 'pending' AND expires_at > @now GROUP BY 1) p USING (cluster_id)`, q.arguments()...)
	return tallies, err
}
