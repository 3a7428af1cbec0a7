#!/usr/bin/env bash
# Builds dist/: an archive of static binaries for each platform, and their checksums.
# Usage: dist.sh VERSION [OS/ARCH]...
set -euo pipefail
cd "$(dirname "$0")/.."
version=${1:?usage: dist.sh VERSION [OS/ARCH]...}
shift
[ $# != 0 ] || set -- linux/amd64 linux/arm64 darwin/amd64 darwin/arm64

rm -rf dist
for platform; do
	name=caserver_${version}_${platform/\//_}
	mkdir -p "dist/$name"
	CGO_ENABLED=0 GOOS=${platform%/*} GOARCH=${platform#*/} go build -trimpath \
		-ldflags "-s -w -X caserver/internal/cli.version=$version -X main.version=$version" -o "dist/$name/" ./cmd/...
	cp -R README.md docs deployments "dist/$name/"
	tar -C dist -czf "dist/$name.tar.gz" "$name"
	rm -r "dist/$name"
done
cd dist
shasum -a 256 ./*.tar.gz | sed 's| \./| |' | tee SHA256SUMS
