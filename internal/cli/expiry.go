package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"caserver/openapi"
)

type expiryCmd struct {
	clusterFilter
	Within string `placeholder:"DURATION" help:"What ends within this time. Default: what has under a quarter of its lifetime (a kubelet's: a tenth), and under a year, left."`
}

func (expiryCmd) Help() string {
	return `Lists the CAs and the certificates in use that are due or expired without renewal, soonest first. For cron: it prints nothing and exits with 0 when none is due, exits with 1 when some are, and with 2 when it could not find out.

	caserver expiry
	caserver expiry -c prod --within 30d`
}

// A dueItem is a certificate in use, or a CA's active generation.
type dueItem struct {
	Cluster      string    `json:"cluster"`
	CA           string    `json:"ca,omitempty"`
	Profile      string    `json:"profile,omitempty"`
	Holder       string    `json:"holder,omitempty"`
	Serial       string    `json:"serial,omitempty"`
	NotAfter     time.Time `json:"not_after"`
	NotInstalled bool      `json:"not_installed,omitempty"`
}

func (c *expiryCmd) Run(ctx context.Context, a *app) error {
	due, err := c.find(ctx, a)
	if err == nil {
		err = table[dueItem]{"EXPIRES WHEN CLUSTER PROFILE HOLDER SERIAL NOTE", func(d dueItem) []any {
			note := present(when(d.NotAfter.Before(time.Now()), "expired"), when(d.NotInstalled, "a newer one was issued and is not in use"), when(d.CA != "", "rotate it"))
			return []any{d.NotAfter, relative(d.NotAfter), d.Cluster, d.Profile, cmp.Or(d.Holder, "CA "+d.CA), d.Serial, note}
		}, when(isTerminal(a.stderr), "Nothing is due.")}.print(a, 0, onePage(due))
	}
	switch {
	case err != nil:
		return exitError{exitUnknown, err}
	case len(due) > 0:
		return fmt.Errorf("%s due", count(len(due), "certificate"))
	}
	return nil
}

func (c *expiryCmd) find(ctx context.Context, a *app) ([]dueItem, error) {
	api, err := a.connect()
	if err != nil {
		return nil, err
	}
	var due []dueItem
	leaves, err := page[openapi.Expiry](func(limit int, cursor string) ([]openapi.Expiry, string, error) {
		list, err := orEmpty(api.ListExpiry(ctx, openapi.ListExpiryParams{Cluster: c.Cluster, Within: c.Within, Limit: limit, Cursor: cursor}))
		for _, ca := range list.CAs {
			due = append(due, dueItem{Cluster: ca.Cluster, CA: ca.CA, NotAfter: ca.NotAfter})
		}
		return list.Items, list.NextCursor, err
	}).all()
	if err != nil {
		return nil, err
	}
	for _, e := range leaves {
		due = append(due, dueItem{e.Cluster, "", e.Profile, e.Holder, e.Serial, e.NotAfter, e.NotInstalled})
	}
	slices.SortStableFunc(due, func(a, b dueItem) int { return a.NotAfter.Compare(b.NotAfter) })
	return due, nil
}
