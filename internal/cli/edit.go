package cli

import (
	"fmt"
	"slices"
	"strings"

	"caserver/client"
	"caserver/internal/pki"
	"caserver/internal/problem"
)

// The API's PUT replaces a whole record. On a command line that would lose whatever was not typed again, so
// create never changes a record, and update changes only what its flags name.

func isMissing(err error) bool { return client.Code(err) == string(problem.NotFound) }

func errExists(kind, name string) error {
	return fmt.Errorf("%s %q exists, with other settings. See them with: caserver %[1]s show. Change them with: caserver %[1]s update", kind, name)
}

type removeFlag struct {
	Remove []string `placeholder:"VALUE" help:"Take a value out of the lists that hold it."`
}

func (f removeFlag) removeFrom(lists ...*[]string) error {
	for _, value := range f.Remove {
		found := false
		for _, list := range lists {
			kept := slices.DeleteFunc(slices.Clone(*list), func(entry string) bool { return sameEntry(entry, value) })
			found, *list = found || len(kept) < len(*list), kept
		}
		if !found {
			return fmt.Errorf("--remove %s: no list has that value, so nothing was changed", value)
		}
	}
	return nil
}

func sameEntry(stored, typed string) bool {
	host, err := pki.ParseHost(typed)
	return strings.EqualFold(stored, strings.TrimSpace(typed)) || err == nil && host == stored
}

// extend adds values to a list without sharing its memory.
func extend[T comparable](list []T, values []T) []T {
	list = slices.Clone(list)
	for _, value := range values {
		if !slices.Contains(list, value) {
			list = append(list, value)
		}
	}
	return list
}
