package kubesigner

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"

	certificates "k8s.io/api/certificates/v1"
	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

const (
	component       = "kube-signer"
	requestResource = "certificatesigningrequests"
	clusterInfoName = "cluster-info"
)

type request = certificates.CertificateSigningRequest

// kubernetes makes every call to the API server, so it is also the list of what the RBAC must allow.
// It uses REST clients because each of client-go's typed clients compiles in all the API groups.
type kubernetes struct {
	http               *http.Client
	certificates, core *rest.RESTClient
}

func newKubernetes(config *rest.Config) (*kubernetes, error) {
	scheme := runtime.NewScheme()
	if err := errors.Join(certificates.AddToScheme(scheme), core.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.ContentType = runtime.ContentTypeProtobuf
	config.UserAgent = component
	// The number of workers bounds the load, and the API server's own flow control does the rest.
	config.QPS = -1

	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	forGroup := func(path string, version schema.GroupVersion) (*rest.RESTClient, error) {
		config.APIPath, config.GroupVersion = path, &version
		return rest.RESTClientForConfigAndClient(config, httpClient)
	}
	k := &kubernetes{http: httpClient}
	if k.certificates, err = forGroup("/apis", certificates.SchemeGroupVersion); err != nil {
		return nil, err
	}
	if k.core, err = forGroup("/api", core.SchemeGroupVersion); err != nil {
		return nil, err
	}
	return k, nil
}

func (k *kubernetes) close() { utilnet.CloseIdleConnectionsFor(k.http.Transport) }

func (k *kubernetes) requests() cache.ListerWatcher {
	return cache.NewListWatchFromClient(k.certificates, requestResource, meta.NamespaceAll, fields.Everything())
}

// ping fails unless requests can be listed now. An informer hides its own failures.
func (k *kubernetes) ping(ctx context.Context) error {
	return explain("listing requests", k.certificates.Get().Resource(requestResource).Param("limit", "1").Do(ctx).Error())
}

// update writes a request's "status" or "approval", unless the request has changed since it was read.
func (k *kubernetes) update(ctx context.Context, r *request, subresource string) error {
	err := k.certificates.Put().Resource(requestResource).Name(r.Name).SubResource(subresource).Body(r).Do(ctx).Error()
	return explain("writing the request's "+subresource, err)
}

// warn attaches an event to a request, which kubectl describe shows. A condition would not do: the
// controller manager clears away an unapproved request only while it has none.
func (k *kubernetes) warn(ctx context.Context, r *request, why reason) error {
	now := meta.Now()
	event := &core.Event{
		// With a name made from the content, two copies of the signer record one event.
		ObjectMeta: meta.ObjectMeta{Name: fmt.Sprintf("%s.%.8x", r.UID, sha256.Sum256([]byte(why.message)))},
		InvolvedObject: core.ObjectReference{
			APIVersion: certificates.SchemeGroupVersion.String(), Kind: "CertificateSigningRequest", Name: r.Name, UID: r.UID,
		},
		Type: core.EventTypeWarning, Reason: why.code, Message: why.message,
		Source: core.EventSource{Component: component}, FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}
	err := k.core.Post().Namespace(meta.NamespaceDefault).Resource("events").Body(event).Do(ctx).Error()
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return explain("recording an event", err)
}

func (k *kubernetes) clusterInfo(ctx context.Context) (*core.ConfigMap, error) {
	info := &core.ConfigMap{}
	err := k.core.Get().Namespace(meta.NamespacePublic).Resource("configmaps").Name(clusterInfoName).Do(ctx).Into(info)
	return info, explain("reading cluster-info", err)
}

func (k *kubernetes) updateClusterInfo(ctx context.Context, info *core.ConfigMap) error {
	err := k.core.Put().Namespace(meta.NamespacePublic).Resource("configmaps").Name(clusterInfoName).Body(info).Do(ctx).Error()
	return explain("writing cluster-info", err)
}

func explain(action string, err error) error {
	switch {
	case err == nil:
		return nil
	case apierrors.IsForbidden(err):
		return fmt.Errorf("%s: %w; apply the RBAC in deployments/kube-signer", action, err)
	case apierrors.IsUnauthorized(err):
		return fmt.Errorf("%s: %w; the API server does not accept the kubeconfig's credential, which 'caserver agent --kube-signer' renews", action, err)
	}
	return fmt.Errorf("%s: %w", action, err)
}

// isConflictOrGone reports whether someone else changed or deleted the object first.
func isConflictOrGone(err error) bool { return apierrors.IsConflict(err) || apierrors.IsNotFound(err) }
