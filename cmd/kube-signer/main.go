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

// version is set at build time with -ldflags "-X main.version=...".
var version = "dev"

func main() {
	var flags struct {
		kubesigner.Config
		Version kong.VersionFlag `help:"Print the version."`
	}
	command := kong.Parse(&flags, kong.Name("kube-signer"), kong.Vars{"version": "kube-signer " + version},
		kong.Description("Serve a Kubernetes cluster's certificate signing requests from caserver."))

	log := slog.New(slog.NewTextHandler(os.Stderr, nil))
	klog.SetSlogLogger(log)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	command.FatalIfErrorf(kubesigner.Run(ctx, flags.Config, log))
}
