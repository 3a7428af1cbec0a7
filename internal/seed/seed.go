// Package seed gives each random test its source, and makes a failure repeatable.
package seed

import (
	"math/rand/v2"
	"os"
	"strconv"
	"testing"
)

// variable repeats a run, or tries another.
const variable = "CASERVER_SEED"

// Random returns a source with the test's usual seed, unless the environment names another. It logs the seed, which
// go test shows if the test fails.
func Random(t testing.TB, usual uint64) *rand.Rand {
	t.Helper()
	if text := os.Getenv(variable); text != "" {
		var err error
		if usual, err = strconv.ParseUint(text, 10, 64); err != nil {
			t.Fatalf("%s must be a whole number", variable)
		}
	}
	t.Logf("to repeat this run, set %s=%d", variable, usual)
	return rand.New(rand.NewPCG(usual, 0))
}
