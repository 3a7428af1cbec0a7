//go:build e2e

package faults

import (
	"bytes"
	"context"
	"io"
	"net"
	"sync/atomic"
	"testing"

	"caserver/test/e2e/harness"
)

// A proxy is the network between the service and one Postgres.
type proxy struct {
	address string
	// lostReplies is how many of the next commits succeed without the service hearing of it.
	lostReplies atomic.Int64
	// silent swallows all that is sent, as a failed switch does.
	silent atomic.Bool
	cuts   atomic.Pointer[cut]
}

type cut struct {
	context.Context
	now context.CancelFunc
}

func startProxy(t *testing.T, target string) *proxy {
	p := &proxy{address: harness.FreeAddress(t)}
	p.cutAll()
	listener, err := net.Listen("tcp", p.address)
	harness.Check(t, err)
	t.Cleanup(func() {
		listener.Close()
		p.cutAll()
	})
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go p.forward(conn, target)
		}
	}()
	return p
}

// cutAll closes every connection, whatever it is in the middle of.
func (p *proxy) cutAll() {
	ctx, cancel := context.WithCancel(context.Background())
	if old := p.cuts.Swap(&cut{ctx, cancel}); old != nil {
		old.now()
	}
}

func (p *proxy) forward(service net.Conn, target string) {
	defer service.Close()
	database, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	defer database.Close()
	defer context.AfterFunc(p.cuts.Load(), func() { database.Close() })()
	go func() {
		io.Copy(link{p, database, false}, service)
		database.Close()
	}()
	io.Copy(link{p, service, true}, database)
}

type link struct {
	*proxy
	to      net.Conn
	replies bool
}

// committed is the message with which Postgres confirms a commit.
var committed = []byte("C\x00\x00\x00\x0bCOMMIT\x00")

func (l link) Write(data []byte) (int, error) {
	if l.silent.Load() {
		return len(data), nil
	}
	if left := l.lostReplies.Load(); l.replies && left > 0 && bytes.Contains(data, committed) && l.lostReplies.CompareAndSwap(left, left-1) {
		return 0, net.ErrClosed
	}
	return l.to.Write(data)
}
