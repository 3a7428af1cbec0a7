package service

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"caserver/openapi"
)

func holderNames(list []openapi.Blocker) []string {
	return each(list, func(b openapi.Blocker) string { return b.Name })
}

func TestADryRunNamesRestartsBlockersAndLosersAndChangesNothing(t *testing.T) {
	c := onOwn(t).kubernetes()
	both := []openapi.Phase{openapi.PhaseStaged, openapi.PhaseRetired}
	cp1, w1 := c.boot("cp1"), c.boot("w1")
	c.service.Advance(time.Hour)
	cp1.programs = []openapi.Program{
		{Name: "etcd", Healthy: true, Restarts: map[string][]openapi.Phase{"etcd": both}},
		{Name: "apiserver", Healthy: true, Restarts: map[string][]openapi.Phase{"etcd": both, "kubernetes": {openapi.PhaseActive}}},
	}
	cp1.catchUp()
	c.setProfile("backup", openapi.ProfileSpec{CA: "kubernetes", Usages: []openapi.Usage{openapi.UsageClient}, Allow: openapi.Allow{CommonNames: []string{"job"}}})
	c.issue("backup", "", "CN=job")
	c.issue("user", "", "CN=alice")
	restarts := func(plan *openapi.RotationPlan) []string {
		return each(plan.Restarts, func(r openapi.Restart) string { return fmt.Sprint(r.Program, r.Times, r.NodeNames) })
	}
	events := len(c.audit(""))

	plan := must(c.PlanRotation(ctx, c.name, "kubernetes", openapi.RotationSpec{}))(t)
	inOrder(t, "restarts", restarts(plan), "apiserver1 [cp1]")
	inOrder(t, "blockers", holderNames(plan.Blockers), "job (backup)", w1.node, "w2")
	inOrder(t, "cut off", holderNames(plan.CutOff), "alice (user)")
	mentions(t, fmt.Sprint(plan.Warnings), "Only one API server")

	plan = must(c.PlanRotation(ctx, c.name, "kubernetes", openapi.RotationSpec{Mode: openapi.RotationModeRenew}))(t)
	equal(t, "a renewal waits for and cuts off", [2]int{plan.Blocked, plan.CutOffCount}, [2]int{2, 0})

	plan = must(c.PlanClusterRotation(ctx, c.name, openapi.ClusterRotationSpec{Compromised: true}))(t)
	inOrder(t, "shared restarts", restarts(plan), "apiserver3 [cp1]", "etcd2 [cp1]")
	inOrder(t, "cut off", holderNames(plan.CutOff), "alice (user)", "job (backup)", "w1", "w2")
	equal(t, "refusal", plan.Refusals[0].Code, "acknowledgement_required")

	equal(t, "events", len(c.audit("")), events)
	c.viaPeer().generations("kubernetes", "active TRUSTED_IN_USE_ALL")
	c.generations("kubernetes", "active TRUSTED_IN_USE_ALL")
	mentions(t, fmt.Sprint(c.rotate("kubernetes", openapi.RotationSpec{}).Warnings), "wait for job (backup)", "cuts off alice")
}

func TestOnlyAControlPlaneNodeCanPreventARotation(t *testing.T) {
	c := onShared(t).kubernetes()
	signs := []openapi.Program{{Name: "controller-manager", Healthy: true, Prevents: map[string]string{"kubernetes": "it signs\nwith ca.key"}}}
	cp1, w1 := c.boot("cp1"), c.boot("w1")
	cp1.programs, w1.programs = signs, signs
	cp1.catchUp()
	w1.catchUp()
	refused(c.StartRotation(ctx, c.name, "kubernetes", openapi.RotationSpec{}))(t, "rotation_blocked", `"cp1"`, "it signs with ca.key")
	refused(c.StartClusterRotation(ctx, c.name, openapi.ClusterRotationSpec{}))(t, "rotation_blocked", `"cp1"`)
	refused(c.GetRotation(ctx, c.name, "etcd"))(t, "not_found")
	cp1.programs = nil
	cp1.catchUp()
	c.rotate("kubernetes", openapi.RotationSpec{})
}

func TestAClustersRotationsStepTogether(t *testing.T) {
	c := onShared(t).kubernetes()
	fleet := []*machine{c.boot("cp1"), c.boot("w1"), c.boot("w2")}
	phases := func() string {
		var all []openapi.Phase
		for _, ca := range []string{"kubernetes", "etcd", "front-proxy", "node", "service-account"} {
			all = append(all, must(c.GetRotation(ctx, c.name, ca))(t).Phase)
		}
		return fmt.Sprint(all)
	}
	for round := range 2 {
		equal(t, "rotations", len(must(c.StartClusterRotation(ctx, c.name, openapi.ClusterRotationSpec{}))(t).Items), 5)
		for _, step := range [][2]string{
			{"[staged staged staged staged staged]", "[active active active active active]"},
			{"[active active active active active]", "[retired retired retired retired active]"},
			{"[retired retired retired retired active]", "[done done done done active]"},
		} {
			// Only a worker is behind, which most of the CAs do not concern.
			fleet[0].catchUp()
			fleet[1].catchUp()
			if round == 0 {
				time.Sleep(time.Second)
			}
			equal(t, "phases", phases(), step[0])
			fleet[2].catchUp()
			eventually(t, "the phases are "+step[1], func() bool { return phases() == step[1] })
		}
	}
	trusted := func() int { return len(c.keyIDs(string(must(c.GetServiceAccountPublicKeys(ctx, c.name))(t)))) }
	equal(t, "service-account keys", trusted(), 3)

	// Giving up a third leaves the second as it was, so that its old keys can still be dropped.
	c.rotate("service-account", openapi.RotationSpec{})
	back := must(c.AbortRotation(ctx, c.name, "service-account"))(t)
	equal(t, "after the abort", fmt.Sprint(back.Phase, back.From, back.To, trusted()), "active2 3 3")
	c.advance("service-account")
	equal(t, "service-account keys", trusted(), 1)
}

func TestAClustersRotationLeavesNoOutsideRootUnasked(t *testing.T) {
	c := onShared(t).generic()
	root := outsider(t, authority("Example Root"), nil)
	pair := outsider(t, authority("Example Team"), root).pair(t)
	c.addCA("team", openapi.CASpec{Certificate: pair.Certificate + root.pem(), Key: pair.Key})
	refused(c.StartClusterRotation(ctx, c.name, openapi.ClusterRotationSpec{}))(t, "rotation_blocked", "outside root", "except")
	started := must(c.StartClusterRotation(ctx, c.name, openapi.ClusterRotationSpec{Except: []string{"Team"}}))(t)
	inOrder(t, "rotating", each(started.Items, func(r openapi.Rotation) string { return r.CA }), "node", "db")
}

func TestARotationWarnsBeforeItLeavesTheOldestCABehind(t *testing.T) {
	c := onShared(t).generic()
	first := c.bundle("db")[0]
	for i := range 8 {
		warnings := c.rotate("db", openapi.RotationSpec{}).Warnings
		c.force("db")
		c.force("db")
		c.awaitPhase("db", openapi.PhaseDone)
		l := c.host("app", "")
		equal(t, "the first CA verifies", c.trusts(l, first), i < 7)
		equal(t, "a warning names it", strings.Contains(fmt.Sprint(warnings), first.Subject.String()), i == 7)
		c.revoke(l, "")
	}
}
