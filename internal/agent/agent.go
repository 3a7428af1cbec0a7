// Package agent keeps a node's certificates, keys and trust bundles as the service assigns them, restarts the
// programs that need it, and reports what they run with.
//
// All work happens in passes. A pass compares the assignment with the files and the processes, takes the steps that
// are possible now, and never waits for another node. It has four parts: a plan lays out the node, a writer changes
// its files, a restarter makes its programs read them, and a reporter tells the service. What a pass must remember
// is on disk before it acts, so the agent can be killed at any point.
package agent

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"caserver/client"
	"caserver/openapi"
)

// LayoutKubeadm gives a node kubeadm's files. With any other layout it gets only those that its config file names.
const LayoutKubeadm = "kubeadm"

const (
	minPause = 400 * time.Millisecond
	// maxWaitPause is well within the 30 s after which a claim to a lease lapses.
	maxWaitPause   = 5 * time.Second
	maxOutagePause = time.Minute
)

// Options are an agent's settings. URL, Cluster, Node and APIPort default to those of the previous run.
type Options struct {
	Dir string
	URL string
	// Token enrols a node that has no working identity.
	Token string
	// Trust (PEM) or TrustSHA256 gives first trust in the service. With neither and no trust.pem, the system's CAs apply.
	Trust       []byte
	TrustSHA256 string

	Cluster, Node string
	// DNSNames and IPs describe a node that joins with a group token.
	DNSNames []string
	IPs      []netip.Addr

	Layout     string
	APIPort    int
	KubeSigner bool
	Config     Config
	// KeyType is that of new keys. The default is ECDSA P-256.
	KeyType openapi.KeyType

	Version string
	Log     *slog.Logger
	// Now is the clock. Nil means the system's.
	Now func() time.Time
}

// An Agent manages one node's files. Several may be open on a folder; a lock runs their passes one at a time.
type Agent struct {
	options Options
	log     *slog.Logger
	state   *state
	// stateFile is the state as this agent last left it on disk.
	stateFile []byte

	link       link
	assignment *openapi.Assignment
	etag       string
	// tokenTried is set once the token has been offered for the profiles that only a token gets.
	tokenTried bool
	// enrolled is set once the token has given the node its identity.
	enrolled bool
	signer   signerSetup

	// The latest observations. An idle pass probes again only while unsettled is set.
	processes processList
	probes    map[string]*probeResult
	unsettled bool
	// missingSince is when files were first found missing as in a kubeadm reset.
	missingSince time.Time

	backoffs  map[string]*backoff
	announced []string
	reporter  reporter
}

// Open reads what earlier runs left in the folder. It makes no connection.
func Open(options Options) (*Agent, error) {
	var err error
	if options.Dir, err = filepath.Abs(options.Dir); err != nil {
		return nil, err
	}
	if options.Now == nil {
		options.Now = time.Now
	}
	options.KeyType = cmp.Or(options.KeyType, openapi.KeyTypeP256)
	a := &Agent{options: options, log: cmp.Or(options.Log, slog.Default()), probes: map[string]*probeResult{}, backoffs: map[string]*backoff{}}
	// Others may read trust.pem, as kube-signer does.
	if err := os.MkdirAll(a.home(), 0o755); err != nil {
		return nil, err
	}
	if err := a.readState(); err != nil {
		return nil, err
	}
	return a, nil
}

// readState reloads the state file if another run has changed it. That run may also have changed the node's identity,
// so the cached assignment and the last report are discarded.
func (a *Agent) readState() error {
	path := a.home("state.json")
	onDisk := file{path: path}.read()
	if a.state != nil && bytes.Equal(onDisk, a.stateFile) {
		return nil
	}
	s, err := loadState(path)
	if err == nil {
		err = s.adopt(a.options)
	}
	if err != nil {
		return err
	}
	a.link.close()
	a.state, a.stateFile, a.link, a.etag, a.reporter.last = s, onDisk, link{}, "", nil
	return nil
}

// Close ends the connection to the service.
func (a *Agent) Close() { a.link.close() }

// home names a path in the agent's own folder.
func (a *Agent) home(names ...string) string { return homePath(a.options.Dir, names...) }

func homePath(dir string, names ...string) string {
	return filepath.Join(append([]string{dir, "caserver"}, names...)...)
}

// Once brings the node up to date and returns. With reload it also restarts what needs it. It waits for
// approvals, leases and health until ctx ends.
func (a *Agent) Once(ctx context.Context, reload bool) error {
	began := time.Now()
	var waits []string
	for {
		result, err := a.runPass(ctx, mode{reload: reload})
		if ctx.Err() != nil && len(waits) > 0 {
			return fmt.Errorf("stopped while waiting: %s. Run the agent again to go on from here", strings.Join(waits, "; "))
		}
		if err != nil {
			return err
		}
		if waits = result.waits; len(waits) == 0 {
			return result.err()
		}
		sleep(ctx, pauseAfter(began, maxWaitPause))
	}
}

// Run keeps the node up to date until ctx ends. It returns an error only if the service refuses the node before any
// call has succeeded, which a retry would not fix.
func (a *Agent) Run(ctx context.Context) error {
	unlock, err := tryLock(a.home())
	if err != nil {
		return err
	}
	defer unlock()
	calm := time.Now()
	var waits []string
	for ctx.Err() == nil {
		result, err := a.runPass(ctx, mode{reload: true, resident: true})
		if err == nil && !slices.Equal(waits, result.waits) {
			waits, calm = result.waits, time.Now()
		}
		switch {
		case ctx.Err() != nil:
		case err != nil && a.assignment == nil && !isTransient(err):
			return err
		case err != nil:
			a.announce(failure(err))
			sleep(ctx, jitter(max(time.Second, pauseAfter(calm, maxOutagePause))))
		case result.hurry:
			sleep(ctx, pauseAfter(calm, maxWaitPause))
		default:
			pause := min(jitter(a.pace()), heartbeat-a.options.Now().Sub(a.reporter.sentAt))
			if !result.wake.IsZero() {
				pause = min(pause, result.wake.Sub(a.options.Now()))
			}
			sleep(ctx, max(pause, minPause))
			calm = time.Now()
		}
	}
	return nil
}

// pace is how often the service wants to be asked for changes.
func (a *Agent) pace() time.Duration {
	return time.Duration(max(a.assignment.PollSeconds, 1)) * time.Second
}

// An outage is a failure to get an answer from the service, as opposed to a refusal or a fault of the node.
type outage struct{ error }

func (o outage) Unwrap() error { return o.error }

// fromService wraps a transient error of a call to the service as an outage.
func fromService(err error) error {
	if client.Temporary(err) {
		return outage{err}
	}
	return err
}

func isTransient(err error) bool { return errors.As(err, new(outage)) }

// pauseAfter slows down in proportion to how long a wait has lasted.
func pauseAfter(began time.Time, limit time.Duration) time.Duration {
	return min(max(time.Since(began)/50, minPause), limit)
}

// jitter keeps agents that started together from calling together.
func jitter(d time.Duration) time.Duration { return d - d/10 + rand.N(d/5) }

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

// announce logs each remark once, for as long as it stays true.
func (a *Agent) announce(result *result) {
	for level, remarks := range map[slog.Level][]string{slog.LevelInfo: result.waits, slog.LevelWarn: result.notes, slog.LevelError: result.problems} {
		for _, remark := range remarks {
			if !slices.Contains(a.announced, remark) {
				a.log.Log(context.Background(), level, remark)
			}
		}
	}
	a.announced = result.remarks()
}
