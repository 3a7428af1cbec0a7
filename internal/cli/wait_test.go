package cli

import (
	"bufio"
	"context"
	"io"
	"strings"
	"testing"

	"caserver/internal/servertest"
	"caserver/openapi"
)

// A running command is one whose notes a test reads as they come.
type running struct {
	t     *testing.T
	notes *bufio.Scanner
	code  chan int
}

func launch(ctx context.Context, t *testing.T, service *servertest.Service, line string) running {
	reader, writer := io.Pipe()
	r := running{t, bufio.NewScanner(reader), make(chan int, 1)}
	t.Cleanup(func() { reader.Close() })
	go func() {
		r.code <- Run(ctx, append(strings.Fields(line), "--data-dir", service.Storage.DataDir), nil, io.Discard, writer)
		writer.Close()
	}()
	return r
}

func (r running) says(text string) {
	r.t.Helper()
	var said []string
	for r.notes.Scan() {
		if said = append(said, r.notes.Text()); strings.Contains(r.notes.Text(), text) {
			return
		}
	}
	r.t.Fatalf("the command ended without saying %q: %q", text, said)
}

func (r running) endsWith(code int) {
	r.t.Helper()
	var said []string
	for r.notes.Scan() {
		said = append(said, r.notes.Text())
	}
	if got := <-r.code; got != code {
		r.t.Fatalf("the exit code is %d, want %d: %q", got, code, said)
	}
}

func clusterWithMember(t *testing.T) *servertest.Service {
	service := servertest.Start(t)
	must(service.Admin.PutCluster(t.Context(), "prod", openapi.ClusterSpec{Endpoint: "k8s.example.com"}))
	must(service.Admin.PutNode(t.Context(), "prod", "e1", openapi.NodeSpec{Roles: []string{openapi.Etcd}}))
	return service
}

func TestWatchOutlastsAnOutageAndAnInterruptLeavesTheRotation(t *testing.T) {
	service := clusterWithMember(t)
	ctx, interrupt := context.WithCancel(t.Context())
	rotate := launch(ctx, t, service, "ca rotate etcd -c prod")
	rotate.says("waits for e1")
	service.Stop()
	rotate.says("does not answer")
	service.Restart()
	rotate.says("waits for e1")
	interrupt()
	rotate.says("the rotation goes on")
	rotate.endsWith(exitFailure)
	if phase := must(service.Admin.GetRotation(t.Context(), "prod", "etcd")).Phase; phase != openapi.PhaseStaged {
		t.Errorf("the phase is %s", phase)
	}
}

func TestWaitForApprovalOutlastsAnOutage(t *testing.T) {
	service := clusterWithMember(t)
	must(service.Admin.PutProfile(t.Context(), "prod", "user", openapi.ProfileSpec{Approval: openapi.ApprovalManual}))
	operator := must(service.Admin.CreateToken(t.Context(), openapi.TokenSpec{Role: openapi.RoleOperator, Cluster: "prod"}))
	kubeconfig := launch(t.Context(), t, service, "kubeconfig someone -c prod --token "+operator.Token)
	kubeconfig.says("waits for approval")
	service.Stop()
	kubeconfig.says("does not answer")
	service.Restart()
	waiting := must(service.Admin.ListRequests(t.Context(), "prod", openapi.ListRequestsParams{})).Items
	must(service.Admin.ApproveRequest(t.Context(), "prod", waiting[0].ID))
	kubeconfig.endsWith(0)
}
