//go:build e2e

// Command pause holds a pod's namespaces open. As a container of its own it prints its arguments first.
package main

import (
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
)

func main() {
	fmt.Println(strings.Join(os.Args[1:], " "))
	// kubeadm upgrade runs a Job that asks for the version, and must end.
	if slices.Contains(os.Args, "-v") {
		return
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	<-stop
}
