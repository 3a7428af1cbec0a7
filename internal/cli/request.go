package cli

import (
	"context"
	"slices"

	"caserver/client"
	"caserver/openapi"
)

type requestCmd struct {
	List    requestListCmd    `cmd:"" help:"List the requests that wait for approval, oldest first."`
	Show    requestShowCmd    `cmd:"" help:"Show why a request waits, and what approving it now would issue."`
	Approve requestApproveCmd `cmd:"" help:"Run policy again and issue the certificate. Nobody approves their own request."`
	Deny    requestDenyCmd    `cmd:"" help:"Deny a request."`
}

type requestArg struct {
	ID string `arg:"" help:"The request's ID."`
	inCluster
}

func describeRequest(r *openapi.Request) record {
	lines := record{
		{"Request", r.ID}, {"State", r.State}, {"Profile", r.Profile}, {"For", r.Holder}, {"Class", r.Class},
		{"Requester", r.Requester}, {"On behalf of", r.OnBehalfOf}, {"Source", r.Source}, {"Key SHA-256", r.KeySHA256},
		{"Reason", r.Reason}, {"Created", r.CreatedAt}, {"Request expires", when(r.State == openapi.RequestStatePending, moment(r.ExpiresAt))},
		{"Decided by", r.DecidedBy}, {"Denial", r.Denial}, {"Serial", r.Serial}, {"Would be refused", r.Refusal},
	}
	if n := r.NewNode; n != nil {
		lines = append(lines, field{"New node's roles", n.Roles}, field{"New node's names", slices.Concat(n.DNSNames, n.IPs)})
	}
	return append(lines, describePlan(r.Plan)...)
}

type requestListCmd struct {
	inCluster
	State string `placeholder:"STATE" help:"pending (the default), approved, denied, expired or all."`
	limitFlag
}

func (c *requestListCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return table[openapi.Request]{"ID STATE PROFILE FOR REQUESTER CREATED REASON", func(r openapi.Request) []any {
		return []any{r.ID, r.State, r.Profile, r.Holder, r.Requester, relative(r.CreatedAt), r.Reason}
	}, "There is no such request."}.print(a, int(c.Limit), func(limit int, cursor string) ([]openapi.Request, string, error) {
		list, err := orEmpty(api.ListRequests(ctx, c.Cluster, openapi.ListRequestsParams{State: c.State, Limit: limit, Cursor: cursor}))
		return list.Items, list.NextCursor, err
	})
}

type requestShowCmd struct{ requestArg }

func (c *requestShowCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return show(a, describeRequest)(api.GetRequest(ctx, c.Cluster, c.ID))
}

type requestApproveCmd struct{ requestArg }

func (c *requestApproveCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return show(a, describeRequest)(api.ApproveRequest(ctx, c.Cluster, c.ID))
}

type requestDenyCmd struct {
	requestArg
	Reason string `required:"" placeholder:"TEXT" help:"What the requester and the audit trail are told."`
}

func (c *requestDenyCmd) Run(ctx context.Context, a *app, api *client.Client) error {
	return show(a, describeRequest)(api.DenyRequest(ctx, c.Cluster, c.ID, openapi.Denial{Reason: c.Reason}))
}
