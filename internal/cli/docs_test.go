package cli

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"caserver/client"
)

var update = flag.Bool("update", false, "rewrite the reference in docs/cli.md")

const referenceHeading = "\n## Commands\n"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func commands() []*kong.Node { return newParser(&root{}).Model.Leaves(true) }

func commandName(n *kong.Node) string {
	if n.Parent == nil {
		return n.Name
	}
	return commandName(n.Parent) + " " + n.Name
}

func markdown(text string) string { return strings.NewReplacer("*", `\*`, "<", `\<`).Replace(text) }

func flagItem(f *kong.Flag) string {
	usage, help := strings.Replace(f.String(), `="`+f.Default+`"`, "="+strings.ReplaceAll(f.Enum, ",", "|"), 1), markdown(f.Help)
	for _, name := range f.Envs {
		help += " `$" + name + "`"
	}
	return fmt.Sprintf("- `%s`: %s\n", usage, help)
}

// What a command's heading says of these needs no further line.
var obvious = regexp.MustCompile(`^(The \w+'s (name|ID)\.|The cluster\.|Write to this file, wholly.*)$`)

func describeCommand(command *kong.Node) string {
	heading, items := commandName(command), ""
	for _, argument := range command.Positional {
		heading += " " + argument.Summary()
		items += when(!obvious.MatchString(argument.Help), fmt.Sprintf("- `%s`: %s\n", argument.Name, markdown(argument.Help)))
	}
	for _, f := range command.Flags {
		if usage := "--" + f.Name + "=" + f.FormatPlaceHolder(); f.Required {
			heading += " " + usage
		} else if obvious.MatchString(f.Help) {
			heading += " [" + usage + "]"
		}
		items += when(!f.Hidden && !obvious.MatchString(f.Help), flagItem(f))
	}
	prose, examples, _ := strings.Cut(command.Detail, "\n\t")
	return strings.Join(present(
		fmt.Sprintf("\n### `%s`\n%s\n", heading, markdown(strings.TrimSpace(command.Help+" "+prose))),
		when(examples != "", "    "+strings.ReplaceAll(examples, "\n\t", "\n    ")+"\n"),
		items,
	), "\n")
}

func reference() string {
	text := referenceHeading + "\nEvery command takes these flags.\n\n"
	for _, f := range newParser(&root{}).Model.Flags {
		text += flagItem(f)
	}
	for _, command := range commands() {
		text += describeCommand(command)
	}
	return text
}

func TestReferenceFollowsTheCommandTree(t *testing.T) {
	const path = "../../docs/cli.md"
	page := string(must(os.ReadFile(path)))
	introduction, _, _ := strings.Cut(page, referenceHeading)
	switch wanted := introduction + reference(); {
	case *update:
		if err := os.WriteFile(path, []byte(wanted), 0o644); err != nil {
			t.Fatal(err)
		}
	case page != wanted:
		t.Error("docs/cli.md is out of date; run: go test ./internal/cli -run Reference -update")
	}
}

func readAll(pattern string) (text string) {
	for _, path := range must(filepath.Glob(pattern)) {
		text += string(must(os.ReadFile(path)))
	}
	return text
}

var (
	example = regexp.MustCompile(`(?m)^    (?:[^#\n]*[ (])??caserver ([a-z][^|;#>)&\n]*)`)
	word    = regexp.MustCompile(`'[^']*'|"[^"]*"|\S+`)
)

func TestExamplesParse(t *testing.T) {
	for _, page := range []string{"cli", "adopting", "profiles", "revocation"} {
		found := example.FindAllStringSubmatch(strings.ReplaceAll(readAll("../../docs/"+page+".md"), "\\\n", ""), -1)
		if len(found) == 0 {
			t.Errorf("%s.md has no example", page)
		}
		for _, match := range found {
			if _, err := newParser(&root{}).Parse(word.FindAllString(match[1], -1)); err != nil {
				t.Errorf("%s.md: caserver %s: %v", page, match[1], err)
			}
		}
	}
}

func TestEveryOperationHasACommand(t *testing.T) {
	source, operations := readAll("*.go"), reflect.TypeFor[*client.Client]()
	generated := readAll("../../client/operations.gen.go")
	for operation := range operations.Methods() {
		if strings.Contains(generated, ") "+operation.Name+"(") && !regexp.MustCompile(`\bapi\.`+operation.Name+`\b`).MatchString(source) {
			t.Errorf("no command calls %s", operation.Name)
		}
	}
}

func TestEveryClientCommandIsInAScript(t *testing.T) {
	scripts := readAll("testdata/*.txtar")
	for _, command := range commands() {
		run, _ := reflect.PointerTo(command.Target.Type()).MethodByName("Run")
		if last := run.Type.In(run.Type.NumIn() - 1); last == reflect.TypeFor[*client.Client]() && !strings.Contains(scripts, commandName(command)) {
			t.Errorf("no script runs %s", commandName(command))
		}
	}
}
