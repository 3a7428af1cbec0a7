package store

import (
	"fmt"
	"net/netip"
	"reflect"
	"testing"
	"time"

	"caserver/internal/policy"
	"caserver/openapi"
)

func TestAHintIsTheWholeNode(t *testing.T) {
	at := time.Date(2027, 1, 2, 3, 4, 5, 6000, time.UTC)
	full := Node{
		Node: policy.Node{
			Name: "a.example.com", Roles: []string{"etcd", "worker"}, DNSNames: []string{"a.example.com", "b"}, ShortNames: []string{"a"},
			IPs: []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")},
		},
		ID: 1, Revision: 2, Renewal: openapi.RenewalBlocked, CutOff: true, Imported: true, BootstrapAllowedAt: at, CreatedAt: at.Add(time.Hour),
	}
	for _, field := range reflect.VisibleFields(reflect.TypeOf(full)) {
		if reflect.ValueOf(full).FieldByIndex(field.Index).IsZero() {
			t.Errorf("field %s is not tried; add it here and to nodeHint", field.Name)
		}
	}
	for _, n := range []Node{full, {Node: policy.Node{Name: "bare"}}} {
		if got, want := fmt.Sprintf("%+v", *pack(&n).unpack()), fmt.Sprintf("%+v", n); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

func TestHintsForgetANodeToMakeRoomForAnother(t *testing.T) {
	h, c := newHints(nil), &Cluster{ID: 1}
	var name string
	for i := range cachedNodes + 10 {
		name = fmt.Sprint("n", i)
		h.noteNode(c, name, &Node{Node: policy.Node{Name: name}})
	}
	if n, err := h.Node(t.Context(), c, name); err != nil || n.Name != name || len(h.nodes) != cachedNodes {
		t.Errorf("got %v, %v, with %d nodes in memory", n, err, len(h.nodes))
	}
}
