package agent

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	// requestGrace is how long an API server gets for the requests in progress once its port has closed. It would
	// wait for its watches too, which never end.
	requestGrace = 3 * time.Second
	// balancerDelay is how long a load balancer is assumed to need to notice that an API server is down. A new one that
	// opens the port sooner gets connections before it can serve them.
	balancerDelay = 6 * time.Second
	// stopGrace is for the other programs. An etcd member takes 7 s to give up on its clients' watches.
	stopGrace = 20 * time.Second
)

// staticPods restarts static pods through the container runtime: it stops the program, and removes the pod's
// sandbox, upon which the kubelet starts it again within a second or two.
//
// The other ways are too slow to go unnoticed. After a change of its manifest the kubelet leaves a pod stopped
// for 10 s or more, and a program that is only killed earns a crash back-off that doubles each time. Moving the
// manifest away would leave the pod stopped if the agent died.
type staticPods struct {
	conn    *grpc.ClientConn
	runtime cri.RuntimeServiceClient
	// pods holds the runtime's filter for each service's pod. It is missing where there is none left to restart.
	pods map[*service]map[string]string
}

// findStaticPods fails before anything is stopped if the runtime does not answer.
func findStaticPods(ctx context.Context, kubelets processList, b batch) (*staticPods, error) {
	address := "unix:///run/containerd/containerd.sock"
	for _, kubelet := range kubelets {
		address = cmp.Or(kubelet.flag("container-runtime-endpoint"), address)
	}
	conn, err := grpc.NewClient("unix://"+strings.TrimPrefix(address, "unix://"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	p := &staticPods{conn, cri.NewRuntimeServiceClient(conn), map[*service]map[string]string{}}
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	for _, s := range b {
		if !s.isPod() {
			continue
		}
		if err := p.find(ctx, s); err != nil {
			p.close()
			return nil, fmt.Errorf("asking the container runtime at %s: %w. Let the agent reach that socket, or set services.%s.restart in the config file", address, err, s.name)
		}
	}
	return p, nil
}

func (p *staticPods) close() { p.conn.Close() }

const (
	podUIDLabel    = "io.kubernetes.pod.uid"
	containerLabel = "io.kubernetes.container.name"
)

// find takes the newest pod that came from a file, has the manifest's container, and is named as the kubelet names
// static pods. An ordinary pod can choose both names, but not its source.
func (p *staticPods) find(ctx context.Context, s *service) error {
	containers, err := p.runtime.ListContainers(ctx, &cri.ListContainersRequest{Filter: &cri.ContainerFilter{
		LabelSelector: map[string]string{containerLabel: s.manifest.Container},
	}})
	if err != nil {
		return err
	}
	var newest int64
	for _, container := range containers.Containers {
		sandboxes, err := p.runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: &cri.PodSandboxFilter{Id: container.PodSandboxId}})
		if err != nil {
			return err
		}
		for _, sandbox := range sandboxes.Items {
			static := sandbox.Annotations["kubernetes.io/config.source"] == "file" && strings.HasPrefix(sandbox.Metadata.GetName(), s.manifest.Name+"-")
			if static && container.CreatedAt > newest {
				newest, p.pods[s] = container.CreatedAt, map[string]string{podUIDLabel: sandbox.Labels[podUIDLabel]}
			}
		}
	}
	return nil
}

// drain takes a batch's API server out of service before anything that it needs is stopped:
//
//  1. It gets SIGTERM. With --shutdown-delay-duration it goes on serving for that long while /readyz fails, so that
//     the load balancer stops sending it connections. Then it closes its port.
//  2. Its controller manager and scheduler are restarted just before that, while they can still hand over their leadership.
//  3. It finishes its requests, and is killed if it still waits for watches.
func (p *staticPods) drain(ctx context.Context, b batch, delay time.Duration) error {
	api := b.find(apiServerService)
	var stopping errgroup.Group
	stopping.Go(func() error { return p.stop(ctx, api, max(delay, balancerDelay-requestGrace)+requestGrace) })
	for _, name := range []string{managerService, schedulerService} {
		if client := b.find(name); client.isPod() {
			stopping.Go(func() error {
				// Its successor must find the port closed, or it could become the leader and then lose that.
				sleep(ctx, delay-300*time.Millisecond)
				return p.recreate(ctx, client)
			})
		}
	}
	err := stopping.Wait()
	delete(p.pods, b.find(managerService))
	delete(p.pods, b.find(schedulerService))
	return err
}

// shutdownDelay is how long an API server goes on serving after SIGTERM.
func shutdownDelay(apiServers processList) (delay time.Duration) {
	for _, process := range apiServers {
		delay, _ = time.ParseDuration(process.flag("shutdown-delay-duration"))
	}
	return delay
}

// stop sends SIGTERM to the running containers of a service's pod, and SIGKILL after grace.
func (p *staticPods) stop(ctx context.Context, s *service, grace time.Duration) error {
	if p.pods[s] == nil {
		return nil
	}
	containers, err := p.runtime.ListContainers(ctx, &cri.ListContainersRequest{Filter: &cri.ContainerFilter{
		LabelSelector: p.pods[s], State: &cri.ContainerStateValue{State: cri.ContainerState_CONTAINER_RUNNING},
	}})
	var stopping errgroup.Group
	for _, container := range containers.GetContainers() {
		stopping.Go(func() error {
			_, err := p.runtime.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: container.Id, Timeout: int64(grace.Seconds())})
			return err
		})
	}
	if err = cmp.Or(err, stopping.Wait()); err != nil {
		return fmt.Errorf("stopping the pod of %s: %w", s.name, err)
	}
	return nil
}

// recreate has the kubelet start a service's pod afresh.
func (p *staticPods) recreate(ctx context.Context, s *service) error {
	if p.pods[s] == nil {
		return nil
	}
	// After a drain, whatever runs in the API server's pod has only just been started, and serves nobody.
	if s.name != apiServerService {
		if err := p.stop(ctx, s, stopGrace); err != nil {
			return err
		}
	}
	sandboxes, err := p.runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: &cri.PodSandboxFilter{LabelSelector: p.pods[s]}})
	for _, sandbox := range sandboxes.GetItems() {
		// The runtime refuses while the kubelet is in the middle of starting a container there.
		for attempt := 0; attempt < 20; attempt++ {
			if err = p.remove(ctx, sandbox.Id); err == nil {
				break
			}
			sleep(ctx, 250*time.Millisecond)
		}
	}
	if err != nil {
		return fmt.Errorf("removing the pod of %s: %w", s.name, err)
	}
	return nil
}

func (p *staticPods) remove(ctx context.Context, sandbox string) error {
	_, err := p.runtime.StopPodSandbox(ctx, &cri.StopPodSandboxRequest{PodSandboxId: sandbox})
	if err == nil {
		_, err = p.runtime.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: sandbox})
	}
	return err
}
