// Command caserver is the certificate authority service, its node agent and its client.
package main

import (
	"os"

	"caserver/internal/cli"
)

func main() { os.Exit(cli.Main()) }
