// Package cli holds the commands of caserver. A command is a struct of flags with a method
// Run(context.Context, *app) error, which may also take a *client.Client. It reads its input, calls the service
// or a package, and prints.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/alecthomas/kong"
)

// version is set at build time with -ldflags "-X caserver/internal/cli.version=...".
var version = "dev"

// root is the command tree, in the order that help lists it.
type root struct {
	App app `embed:"" group:"Connection and output:"`

	Serve        serveCmd        `cmd:"" group:"Run:" help:"Run the service."`
	Init         initCmd         `cmd:"" group:"Run:" help:"Make a new CA in an empty outside database."`
	Env          envCmd          `cmd:"" group:"Run:" help:"Print the variables that reach the service on this machine."`
	RecoverAdmin recoverAdminCmd `cmd:"" group:"Run:" help:"Make a new admin token, given the database and its master key."`
	Backup       backupCmd       `cmd:"" group:"Run:" help:"Write the whole database to one encrypted file, while the service runs."`
	Restore      restoreCmd      `cmd:"" group:"Run:" help:"Fill an empty database from a backup."`
	MasterKey    masterKeyCmd    `cmd:"" group:"Run:" help:"Rotate the key that seals the CA keys."`

	Cluster clusterCmd `cmd:"" group:"Describe:" help:"Create, adopt and change clusters."`
	Node    nodeCmd    `cmd:"" group:"Describe:" help:"Register nodes, and revoke them."`
	Profile profileCmd `cmd:"" group:"Describe:" help:"Say what certificates look like and who may hold them."`
	Token   tokenCmd   `cmd:"" group:"Describe:" help:"Create and revoke credentials for this service."`

	Agent      agentCmd      `cmd:"" group:"Issue:" help:"Keep a node's certificates, and restart what needs it."`
	Sign       signCmd       `cmd:"" group:"Issue:" help:"Get one certificate."`
	SignFolder signFolderCmd `cmd:"" group:"Issue:" help:"Sign all that kubeadm certs generate-csr wrote."`
	Kubeconfig kubeconfigCmd `cmd:"" group:"Issue:" help:"Make a short-lived kubeconfig for a person."`
	Request    requestCmd    `cmd:"" group:"Issue:" help:"Approve or deny waiting requests."`
	Revoke     revokeCmd     `cmd:"" group:"Issue:" help:"Revoke certificates by serial, file, holder or key."`

	CA             caCmd             `cmd:"" group:"Keys:" help:"Create, import and rotate CAs; fetch bundles and revocation lists."`
	ServiceAccount serviceAccountCmd `cmd:"" group:"Keys:" help:"Fetch and rotate the key of service-account tokens."`

	Check       checkCmd       `cmd:"" group:"Inspect:" help:"Find the faults in kubeadm trees, offline."`
	Certificate certificateCmd `cmd:"" group:"Inspect:" help:"Search and show what was issued."`
	Expiry      expiryCmd      `cmd:"" group:"Inspect:" help:"List what is about to expire."`
	Audit       auditCmd       `cmd:"" group:"Inspect:" help:"Search the audit trail, newest first."`
	Service     serviceCmd     `cmd:"" group:"Inspect:" help:"Fetch the service's own status, trust bundle, metrics and API description."`
	Whoami      whoamiCmd      `cmd:"" group:"Inspect:" help:"Describe the credential in use."`
	Version     versionCmd     `cmd:"" group:"Inspect:" help:"Print the version."`
}

// app is what every command shares: the global flags and the standard streams.
type app struct {
	URL        string `placeholder:"URL" env:"CASERVER_URL" help:"The service, such as https://ca.example.com:8443. Default: the one on this machine."`
	Token      string `placeholder:"TOKEN" env:"CASERVER_TOKEN" help:"The credential. Prefer the variable, since other users can read a command line. An empty one is an error, except to the agent or beside --client-cert."`
	Trust      string `placeholder:"FILE" env:"CASERVER_TRUST" help:"The CAs that verify the service: its trust.pem."`
	ClientCert string `placeholder:"FILE" env:"CASERVER_CLIENT_CERT" help:"A node or kubelet certificate, as the credential in place of a token. An enrolment token that has enrolled its node needs that node's certificate with it."`
	ClientKey  string `placeholder:"FILE" env:"CASERVER_CLIENT_KEY" help:"Its key, unless that is in the same file."`
	DataDir    string `placeholder:"DIR" env:"CASERVER_DATA_DIR" help:"The folder of the service on this machine. Default: /var/lib/caserver for root, else ~/.local/state/caserver."`
	Output     string `short:"o" enum:"table,json" default:"table" env:"CASERVER_OUTPUT" help:"Print a table for people, or json for scripts."`

	// givenEmpty holds the flags that were given with no value, by name, each with how it was given.
	givenEmpty map[string]string
	// warnings came with replies that have no body, and wait for confirm to print them.
	warnings []string

	stdin          io.Reader
	stdout, stderr io.Writer
}

// The exit codes. The first two are as diff and grep use them.
const (
	exitFailure = 1
	exitUnknown = 2
	// exitWaiting means that the same command may succeed once someone else has acted.
	exitWaiting = 3
)

// An exitError gives an error an exit code of its own.
type exitError struct {
	code int
	error
}

func (e exitError) Unwrap() error { return e.error }

// Main runs the process's command line until it ends or is interrupted, and returns the exit code.
func Main() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// A second signal ends a command that is slow to stop.
	context.AfterFunc(ctx, stop)
	return Run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr)
}

// namesOutputFile reports whether a command line uses -o or -out as curl and openssl do.
func namesOutputFile(args []string) bool {
	i := slices.IndexFunc(args, func(arg string) bool { return arg == "-o" || arg == "-out" || arg == "--output" })
	hasValue := i >= 0 && i+1 < len(args)
	return hasValue && args[i+1] != "json" && args[i+1] != "table"
}

// Run runs one command line and returns its exit code.
func Run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	tree := &root{App: app{stdin: stdin, stdout: stdout, stderr: stderr}}
	helped := false
	parser := newParser(tree, kong.Writers(stdout, stderr), kong.Exit(func(int) { helped = true }))
	command, err := parser.Parse(withSynonyms(args))
	// A command that only groups others lists them.
	if failure, ok := errors.AsType[*kong.ParseError](err); ok && !helped && failure.Context.Error == nil {
		if node := failure.Context.Selected(); node != nil && len(node.Children) > 0 {
			parser.Stdout = stderr
			failure.Context.PrintUsage(false)
			return exitUnknown
		}
	}
	if helped {
		return 0
	}
	if err != nil {
		hint := when(namesOutputFile(args), "To write a file, use --out. ")
		fmt.Fprintf(stderr, "caserver: %s\n%sAdd --help to see the flags and examples.\n", printable(err.Error()), hint)
		return exitUnknown
	}
	tree.App.givenEmpty = emptyFlags(command)
	command.BindTo(ctx, (*context.Context)(nil))
	if err = command.BindSingletonProvider(tree.App.connect); err == nil {
		err = command.Run(&tree.App)
	}
	if err == nil {
		return 0
	}
	fmt.Fprintf(stderr, "caserver: %s\n", explain(err))
	if exit, ok := errors.AsType[exitError](err); ok {
		return exit.code
	}
	return exitFailure
}

// withSynonyms accepts the ways in which other programs are asked for help and for their version.
func withSynonyms(args []string) []string {
	switch {
	case len(args) == 0:
		return []string{"--help"}
	case args[0] == "help":
		return withSynonyms(slices.Concat(args[1:], []string{"--help"}))
	case slices.Equal(args, []string{"agent", "--help"}), slices.Equal(args, []string{"agent", "-h"}):
		return []string{"agent", "run", "--help"}
	case args[0] == "--version":
		return slices.Concat([]string{"version"}, args[1:])
	}
	return args
}

func newParser(tree *root, options ...kong.Option) *kong.Kong {
	return kong.Must(tree, append(options,
		kong.Name("caserver"),
		kong.Description("A certificate authority for Kubernetes and etcd clusters."),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, NoExpandSubcommands: true, WrapUpperBound: 120}),
	)...)
}
