package store

import (
	"context"
	"net"
	"sync"
	"time"
)

// sockets are a store's open connections to the database. One to a host that has gone silent would keep its place
// in the pool until its caller gave up, and for a while after, although a standby has taken over.
type sockets struct {
	timeout time.Duration
	open    sync.Map
}

type socket struct {
	net.Conn
	of *sockets
}

func (s *sockets) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: s.timeout}).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	s.open.Store(conn, nil)
	return socket{conn, s}, nil
}

func (s socket) Close() error {
	s.of.open.Delete(s.Conn)
	return s.Conn.Close()
}

// Interrupt fails every call that is waiting for the database. Later ones connect again.
func (s *Store) Interrupt() { s.sockets.closeAll() }

// closeAll fails all that waits for the database.
func (s *sockets) closeAll() {
	for conn := range s.open.Range {
		socket{conn.(net.Conn), s}.Close()
	}
}
