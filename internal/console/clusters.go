package console

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"caserver/internal/ca"
	"caserver/internal/inventory"
	"caserver/internal/registry"
)

// The lengths of lists: on a page of their own, and as a part of another.
const (
	pageSize      = 50
	shownClusters = 20
	shownNext     = 6
	shownNodes    = 10
	shownRequests = 3
)

// A summary is the inventory's survey with its totals and its chart.
type summary struct {
	*inventory.Survey
	ca.Tally
	Nodes int
	// UnhealthyAgents counts the agents that are silent or failing.
	UnhealthyAgents int
	Timeline        timeline
}

func (c *Console) survey(ctx context.Context, v *visit) (o summary, err error) {
	if err := v.may("listClusters", "listExpiry", "listCAs", "getMetrics"); err != nil {
		return o, err
	}
	s, err := parseSpan(v.param("span"))
	if err != nil {
		return o, err
	}
	if o.Survey, err = c.Inventory.Survey(ctx, v.caller, v.cluster, s.Span, shownNext); err != nil {
		return o, err
	}
	o.Timeline = drawTimeline(o.Survey, s, v.cluster, c.Now())
	for _, cluster := range o.Clusters {
		o.Nodes += cluster.Nodes
		o.InUse += cluster.InUse
		o.Due += cluster.Due
		o.Expired += cluster.Expired
		o.Agents += cluster.Agents
		o.UnhealthyAgents += cluster.Silent + cluster.Failing
		o.Pending += cluster.Pending
	}
	return o, nil
}

type overviewPage struct {
	summary
	// Fresh says that the service has no cluster but its own.
	Fresh bool
	Level inventory.Level
	// UnhealthyClusters counts the clusters that need attention.
	UnhealthyClusters int
	// Shown are those from First to Last of the clusters that match. Previous and Following number the pages around them.
	Shown                 []inventory.Standing
	First, Last, Matching int
	Previous, Following   string
}

func (c *Console) overview(ctx context.Context, v *visit) (_ *view, err error) {
	var p overviewPage
	if p.summary, err = c.survey(ctx, v); err != nil {
		return nil, err
	}
	p.Fresh = true
	text := strings.ToLower(v.param("name"))
	for _, cluster := range p.Clusters {
		p.Fresh, p.Level = p.Fresh && cluster.Name == ca.SystemCluster, max(p.Level, cluster.Level())
		if cluster.Level() >= inventory.Warning {
			p.UnhealthyClusters++
		}
		if strings.Contains(cluster.Name, text) {
			p.Shown = append(p.Shown, cluster)
		}
	}
	p.Matching = len(p.Shown)
	// A page that has ceased to exist gives the nearest one.
	at, _ := strconv.Atoi(v.param("page"))
	at = max(1, min(at, (p.Matching+shownClusters-1)/shownClusters))
	p.First, p.Last = (at-1)*shownClusters+1, min(at*shownClusters, p.Matching)
	if p.Shown = p.Shown[p.First-1 : p.Last]; at > 1 {
		p.Previous = strconv.Itoa(at - 1)
	}
	if p.Last < p.Matching {
		p.Following = strconv.Itoa(at + 1)
	}
	return &view{template: "overview", Title: "Overview", Section: "overview", Page: p}, nil
}

type clusterPage struct {
	summary
	Standing inventory.Standing
	Record   *ca.Cluster
	// Reserved says that this is the service's own cluster, which has no nodes.
	Reserved bool
	Requests ca.List[*ca.Request]
	// Shown are the nodes that need attention, and then the first others.
	Shown []ca.ReportedNode
}

func (c *Console) cluster(ctx context.Context, v *visit) (_ *view, err error) {
	if err := v.may("getCluster", "listNodes", "listRequests"); err != nil {
		return nil, err
	}
	p := clusterPage{Reserved: v.cluster == ca.SystemCluster}
	if p.summary, err = c.survey(ctx, v); err != nil {
		return nil, err
	}
	p.Standing = p.Clusters[0]
	if p.Record, err = c.Registry.Cluster(ctx, v.cluster); err != nil {
		return nil, err
	}
	if p.Requests, err = c.Issuance.Requests(ctx, v.cluster, ca.RequestPending, ca.Page{Limit: shownRequests}); err != nil {
		return nil, err
	}
	for _, troubled := range []bool{true, false} {
		nodes, err := c.Registry.Nodes(ctx, v.cluster, registry.NodeFilter{NeedsAttention: troubled}, ca.Page{Limit: shownNodes})
		if err != nil {
			return nil, err
		}
		for _, n := range nodes.Items {
			if len(p.Shown) < shownNodes && !slices.ContainsFunc(p.Shown, func(shown ca.ReportedNode) bool { return shown.Name == n.Name }) {
				p.Shown = append(p.Shown, n)
			}
		}
	}
	return &view{template: "cluster", Title: v.cluster, Section: "overview", Page: p}, nil
}

func (c *Console) requests(ctx context.Context, v *visit) (*view, error) {
	if err := v.may("listRequests"); err != nil {
		return nil, err
	}
	list, err := c.Issuance.Requests(ctx, v.cluster, ca.RequestPending, ca.Page{Limit: pageSize, Cursor: v.param("cursor")})
	return &view{template: "requests", Title: "Approvals · " + v.cluster, Section: "overview", Page: list}, err
}

func (c *Console) nodes(ctx context.Context, v *visit) (*view, error) {
	if err := v.may("listNodes"); err != nil {
		return nil, err
	}
	f := registry.NodeFilter{Text: strings.ToLower(v.param("name")), NeedsAttention: v.param("show") == "attention"}
	list, err := c.Registry.Nodes(ctx, v.cluster, f, ca.Page{Limit: pageSize, Cursor: v.param("cursor")})
	return &view{template: "nodes", Title: "Nodes · " + v.cluster, Section: "overview", Page: list}, err
}

type nodePage struct {
	Node         ca.ReportedNode
	Certificates ca.List[inventory.Record]
}

func (c *Console) node(ctx context.Context, v *visit) (_ *view, err error) {
	if err := v.may("getNode", "listCertificates"); err != nil {
		return nil, err
	}
	var p nodePage
	if p.Node, err = c.Registry.Node(ctx, v.cluster, v.node); err != nil {
		return nil, err
	}
	p.Certificates, err = c.Inventory.Certificates(ctx, v.caller, inventory.Search{
		Cluster: v.cluster, Holder: v.node, State: ca.CertificateCurrent,
	}, ca.Page{Limit: pageSize})
	return &view{template: "node", Title: v.node + " · " + v.cluster, Section: "overview", Page: p}, err
}
