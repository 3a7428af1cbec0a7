// Command findpostgres prints the folder of the Postgres programs that caserver would use, and
// fails if there is none.
package main

import (
	"fmt"
	"os"

	"caserver/internal/localpg"
)

func main() {
	dir, err := localpg.Binaries()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	fmt.Println(dir)
}
