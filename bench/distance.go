package main

import (
	"fmt"
	"io"
	"log"
	"net"
	"path/filepath"
	"time"

	"caserver/internal/server"
)

const distance = 2 * time.Millisecond

// distantReplica starts a second service on the same database, with every reply of Postgres held back.
func (s *service) distantReplica() *service {
	l, postgres := s.lab, s.db.Config()
	// A socket in a private folder keeps the database from other users, as its own does.
	dir := filepath.Dir(writeFile(l.folder(), "relay/empty", nil))
	socket := fmt.Sprintf(".s.PGSQL.%d", postgres.Port)
	listener := must(net.Listen("unix", filepath.Join(dir, socket)))
	l.later(func() { listener.Close() })
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			go relay(near, filepath.Join(postgres.Host, socket))
		}
	}()
	url := fmt.Sprintf("postgres://%s@/%s?host=%s&port=%d", postgres.User, postgres.Database, dir, postgres.Port)
	probe, began := l.connect(url), time.Now()
	const pings = 20
	for range pings {
		check(probe.Ping(l.ctx))
	}
	log.Println("a round trip to the distant Postgres takes", span(time.Since(began)/pings))

	replica := l.launch(l.folder(), "--database-url", url, "--master-key-file", s.path(server.MasterKeyFile))
	replica.Client, replica.db = s.Client, s.db
	return replica
}

// relay delays each piece from when it arrived, so that it adds latency and takes away no bandwidth.
func relay(near net.Conn, socket string) {
	defer near.Close()
	far, err := net.Dial("unix", socket)
	if err != nil {
		return
	}
	go func() {
		io.Copy(far, near)
		far.Close()
	}()
	type piece struct {
		data []byte
		due  time.Time
	}
	pieces := make(chan piece, 64)
	go func() {
		defer close(pieces)
		buffer := make([]byte, 64<<10)
		for n, err := far.Read(buffer); err == nil; n, err = far.Read(buffer) {
			pieces <- piece{append([]byte(nil), buffer[:n]...), time.Now().Add(distance)}
		}
	}()
	for p := range pieces {
		time.Sleep(time.Until(p.due))
		near.Write(p.data)
	}
}
