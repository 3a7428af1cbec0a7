VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
LDFLAGS = -X caserver/internal/cli.version=$(VERSION) -X main.version=$(VERSION)

.PHONY: help run build test race e2e lab lab-long lint generate bench dist clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-9s %s\n", $$1, $$2 }' Makefile

run: ## Start the service on its private Postgres; ARGS go to caserver serve
	@scripts/install.sh postgres
	go build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/caserver
	@exec bin/caserver serve $(ARGS)

build: ## Build caserver and kube-signer into bin/
	go build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/...

test: ## Run the tests that need only Postgres; ARGS go to go test
	@scripts/install.sh postgres
	go test $(ARGS) ./...

race: ## Run the same tests under the race detector, which needs a C compiler
	@scripts/install.sh postgres race
	CGO_ENABLED=1 go test -race -timeout 20m $(ARGS) ./...

# These tests wait much of the time, but a control plane takes about 1 GB, so two packages run at once.
e2e: ## Run the tests against real Kubernetes, etcd and Prometheus; TOPIC picks one folder of test/e2e
	@scripts/install.sh postgres e2e
	go build -buildvcs=false -o bin/e2e/ ./cmd/...
	go test -tags e2e -p 2 -count 1 -timeout 15m $(ARGS) $$(go list -tags e2e ./test/e2e/$(or $(TOPIC),...) | grep -v /e2e/kubeadm)

# These time what a user sees, so they have the machine to themselves.
lab: ## Build, rotate and upgrade whole kubeadm clusters on hosts with systemd; needs root; ARGS go to go test
	@scripts/install.sh lab
	go test -tags e2e -count 1 -timeout 100m -v $(ARGS) ./test/e2e/kubeadm

lab-long: ## The same, with every rotation three times in a row; about an hour
	LAB_ROUNDS=3 $(MAKE) lab

lint: ## Run gofmt, go vet, staticcheck and shellcheck, and check that generated code is current
	@scripts/install.sh postgres lint
	scripts/lint.sh

generate: ## Generate the routes and the client from the OpenAPI file, and schema.sql from the migrations
	@scripts/install.sh postgres
	go generate ./...

bench: ## Measure caserver beside Vault and cfssl; ARGS go to the benchmark
	@scripts/install.sh postgres bench
	PATH="$$(scripts/programs-dir.sh)/bin:$$PATH" go run ./bench $(ARGS)

dist: ## Build release archives and checksums into dist/; PLATFORMS narrows them, as in linux/amd64
	scripts/dist.sh '$(VERSION)' $(PLATFORMS)

clean: ## Remove what build and dist made
	rm -rf bin dist
