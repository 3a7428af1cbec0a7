package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"
)

// invoke restarts or reloads the services of a batch: by the user's command, else as static pods, else through systemd.
func (r *restarter) invoke(ctx context.Context, b batch) error {
	// An interrupted restart may leave a service stopped, so it is not cancelled when the agent is told to stop.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), restartTimeout)
	defer cancel()
	var pods *staticPods
	if slices.ContainsFunc(b, (*service).isPod) {
		var err error
		if pods, err = findStaticPods(ctx, r.processes.of(kubeletProgram), b); err != nil {
			return err
		}
		defer pods.close()
	}
	if err := r.drain(ctx, b, pods); err != nil {
		return err
	}
	// What has been drained is started again whatever else fails.
	var failures []error
	for _, s := range b {
		var err error
		switch {
		case r.record(s).Restart.InPlace:
			err = runCommand(ctx, r.options.Dir, s, "reload", s.Reload)
		case s.Restart != "":
			err = runCommand(ctx, r.options.Dir, s, "restart", s.Restart)
		case s.isPod():
			err = pods.recreate(ctx, s)
		default:
			if err = runCommand(ctx, r.options.Dir, s, "restart", "systemctl restart "+s.program); err != nil {
				err = fmt.Errorf("%w. If it is neither a static pod nor the unit %s, set services.%s.restart in the config file", err, s.program, s.name)
			}
		}
		failures = append(failures, err)
	}
	return errors.Join(failures...)
}

// drain takes a batch's API server and etcd member out of service before they are restarted.
func (r *restarter) drain(ctx context.Context, b batch, pods *staticPods) error {
	transferLeadership := func() {
		etcd := b.find(etcdService)
		if etcd == nil || len(r.record(etcd).Restart.Leases) == 0 {
			return
		}
		if moved, err := r.prober.transferLeadership(ctx, etcd); err != nil {
			r.log.Warn("etcd hands its leadership over as it stops, since it did not when asked", "cause", err)
		} else if moved {
			r.log.Info("etcd has handed its leadership over")
		}
	}
	api := b.find(apiServerService)
	if !api.isPod() {
		transferLeadership()
		return nil
	}
	// The quietest moment is when the balancer has stopped sending requests here, and nothing has stopped yet.
	delay := shutdownDelay(r.processes.of(api.program))
	var quiet sync.WaitGroup
	defer quiet.Wait()
	if delay > time.Second {
		quiet.Go(func() {
			sleep(ctx, delay-time.Second)
			transferLeadership()
		})
	} else {
		transferLeadership()
	}
	return pods.drain(ctx, b, delay)
}

// runCommand keeps the output in a file, because it may hold secrets that a report must not, and because
// a daemon that the command starts would keep a pipe open.
func runCommand(ctx context.Context, dir string, s *service, purpose, command string) error {
	output, err := os.OpenFile(homePath(dir, s.name+"."+purpose+".log"), os.O_CREATE|os.O_WRONLY|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer output.Close()
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", command)
	cmd.Stdout, cmd.Stderr = output, output
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "CASERVER_TOKEN=") })
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("the %s command failed (%w); its output is in %s", purpose, err, output.Name())
	}
	return nil
}
