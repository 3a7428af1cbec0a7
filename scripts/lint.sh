#!/usr/bin/env bash
# Runs every static check, and fails at the end if any did.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
status=0

check() {
	"$@" || {
		echo "lint: failed: $*" >&2
		status=1
	}
}

sources() { git ls-files --cached --others --exclude-standard "$@"; }

formatted() { ! sources -z '*.go' | xargs -0 gofmt -l | grep .; }

shell_scripts() { sources -z '*.sh' .ci/run | xargs -0 shellcheck; }

checksums() { sources -z | xargs -0 cksum; }

generated_code_is_current() {
	local before
	before=$(checksums)
	go generate ./... && diff <(echo "$before") <(checksums)
}

check formatted
check go vet -tags e2e ./...
check go tool -modfile=tools/go.mod staticcheck -tags e2e ./...
check shell_scripts
check generated_code_is_current
[ "$status" = 0 ]
