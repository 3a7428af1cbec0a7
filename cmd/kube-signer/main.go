// Command kube-signer serves a Kubernetes cluster's certificate signing requests from caserver.
package main

import (
	"context"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/alecthomas/kong"
	"k8s.io/klog/v2"

	"caserver/internal/kubesigner"
)

func main() {
	var config kubesigner.Config
	command := kong.Parse(&config, kong.Name("kube-signer"),
		kong.Description("Serve a Kubernetes cluster's certificate signing requests from caserver."))

	log := slog.New(slog.NewTextHandler(os.Stderr, nil))
	klog.SetSlogLogger(log)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	command.FatalIfErrorf(kubesigner.Run(ctx, config, log))
}
