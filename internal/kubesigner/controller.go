package kubesigner

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	certificates "k8s.io/api/certificates/v1"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"caserver/openapi"
)

const (
	// workers is enough for a burst to share the service's commits, and few enough for one client of the API server.
	workers       = 16
	callTimeout   = 30 * time.Second
	minRetryDelay = 200 * time.Millisecond
	maxRetryDelay = 15 * time.Second
)

// A controller works through the cluster's requests over one connection.
type controller struct {
	*connection
	cluster  string
	interval time.Duration
	status   *status
	log      *slog.Logger

	queue     workqueue.TypedRateLimitingInterface[string]
	signUsers atomic.Bool
}

func newController(config Config, c *connection, status *status, log *slog.Logger) *controller {
	return &controller{
		connection: c, cluster: config.Cluster, interval: config.SyncInterval, status: status, log: log,
		queue: workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](minRetryDelay, maxRetryDelay)),
	}
}

func (c *controller) run(ctx context.Context) {
	var running sync.WaitGroup
	defer c.status.forgetRequests()
	defer running.Wait()
	defer c.queue.ShutDown()

	running.Go(func() { c.keepToken(ctx) })
	// No request is touched until both sides answer and are known to be the same cluster.
	for !c.check(ctx) {
		if !sleep(ctx, min(c.interval, time.Second)) {
			return
		}
	}

	enqueue := func(object any) {
		if name, err := cache.DeletionHandlingMetaNamespaceKeyFunc(object); err == nil {
			c.queue.Add(name)
		}
	}
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: c.kubernetes.requests(),
		ObjectType:    &request{},
		Handler:       cache.ResourceEventHandlerFuncs{AddFunc: enqueue, UpdateFunc: func(_, object any) { enqueue(object) }, DeleteFunc: enqueue},
	})
	running.Go(func() { informer.RunWithContext(ctx) })
	for range workers {
		running.Go(func() {
			for c.work(ctx, store) {
			}
		})
	}
	running.Go(func() {
		if cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
			c.status.report(partWatch, nil)
		}
	})
	for sleep(ctx, c.interval) {
		c.check(ctx)
	}
}

// work handles one request from the queue, and reports whether to go on.
func (c *controller) work(ctx context.Context, store cache.Store) bool {
	name, closed := c.queue.Get()
	if closed {
		return false
	}
	defer c.queue.Done(name)
	object, _, _ := store.GetByKey(name)
	r, exists := object.(*request)
	if !exists || nextStep(r) == leave {
		c.status.settle(name)
		c.queue.Forget(name)
		return true
	}

	waits, err := c.advance(ctx, r.DeepCopy())
	switch {
	case ctx.Err() != nil:
		return false
	case err != nil && !isConflictOrGone(err):
		c.status.retrying(name, err)
		c.queue.AddRateLimited(name)
		return true
	case waits:
		c.queue.AddAfter(name, recheckAfter(nextStep(r), time.Since(r.CreationTimestamp.Time)))
	default:
		// After a conflicting write, the watch queues the new version of the request.
		c.status.settle(name)
	}
	c.queue.Forget(name)
	return true
}

// advance takes a request one step on, or reports that it waits for an operator.
func (c *controller) advance(ctx context.Context, r *request) (waits bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	take := c.sign
	if nextStep(r) == approve {
		take = c.approve
	}
	why, err := take(ctx, r)
	if why == nil {
		return false, err
	}
	if !c.status.explained(r, *why) {
		if err := c.kubernetes.warn(ctx, r, *why); err != nil {
			return false, err
		}
		c.log.Warn("request waits", "request", r.Name, "requester", r.Spec.Username, "reason", why.code, "detail", why.message)
	}
	c.status.waiting(r, *why)
	return true, nil
}

// approve approves a serving request that the service would sign, or returns why it must wait.
// It never denies, since the operator may yet add the address to the node.
func (c *controller) approve(ctx context.Context, r *request) (*reason, error) {
	if why := review(r); why != nil {
		return why, nil
	}
	body := signRequest(r)
	body.DryRun = true
	_, err := c.service.Sign(ctx, c.cluster, signers[r.Spec.SignerName].profile, body)
	if why := refusal(err); why != nil {
		return why, nil
	} else if err != nil {
		return nil, fmt.Errorf("asking caserver: %w", err)
	}

	addCondition(r, certificates.CertificateApproved, reason{"NodeRegistered", "kube-signer found every name and address in caserver's record of the node."})
	return nil, c.write(ctx, r, "approval", outcomeApproved)
}

// sign gives an approved request its certificate or a Failed condition, or returns why it must wait.
func (c *controller) sign(ctx context.Context, r *request) (*reason, error) {
	s := signers[r.Spec.SignerName]
	if !s.forNode && !c.signUsers.Load() {
		// Another signer may serve this name, so the request is not ours to fail.
		return because("SignerOff", "kube-signer does not sign for %s unless sign_users is set in the admission of cluster %q in caserver.", r.Spec.SignerName, c.cluster), nil
	}
	if why := review(r); why != nil {
		return nil, c.fail(ctx, r, *why)
	}
	result, err := c.service.Sign(ctx, c.cluster, s.profile, signRequest(r))
	if why := refusal(err); why != nil {
		return nil, c.fail(ctx, r, *why)
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("asking caserver: %w", err)
	case result.Request != nil && result.Status == openapi.SignStatusPending:
		return because("ApprovalPending", "Request %s waits for an operator in caserver: %s", result.Request.ID, result.Request.Reason), nil
	case result.Certificate == "":
		return nil, fmt.Errorf("caserver answered %q without a certificate; check the URL", result.Status)
	}
	r.Status.Certificate = []byte(result.Certificate + result.Chain)
	return nil, c.write(ctx, r, "status", outcomeIssued, "serial", result.Serial, "not_after", result.NotAfter)
}

func (c *controller) fail(ctx context.Context, r *request, why reason) error {
	addCondition(r, certificates.CertificateFailed, why)
	if err := c.write(ctx, r, "status", outcomeFailed, "reason", why.code, "detail", why.message); err != nil {
		return err
	}
	// kubectl describe shows events and leaves conditions out.
	return c.kubernetes.warn(ctx, r, why)
}

func (c *controller) write(ctx context.Context, r *request, subresource string, result outcome, details ...any) error {
	if err := c.kubernetes.update(ctx, r, subresource); err != nil {
		return err
	}
	c.status.count(r.Spec.SignerName, result)
	c.log.With("request", r.Name, "signer", r.Spec.SignerName, "requester", r.Spec.Username).Info("request "+string(result), details...)
	return nil
}

func addCondition(r *request, kind certificates.RequestConditionType, why reason) {
	r.Status.Conditions = append(r.Status.Conditions, certificates.CertificateSigningRequestCondition{
		Type: kind, Status: core.ConditionTrue, Reason: why.code, Message: why.message, LastUpdateTime: meta.Now(),
	})
}
