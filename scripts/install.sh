#!/usr/bin/env bash
# Installs the missing programs of each named set, and changes nothing where all are there.
#
#   postgres   the server binaries, from the system's package manager
#   race       a C compiler, for Go's race detector
#   lint       the checker of shell scripts
#   e2e        the real programs that test/e2e runs (Debian or Ubuntu, and micromamba)
#   lab        what the hosts of test/e2e/kubeadm run, besides the set e2e
#   bench      Vault and cfssl (micromamba)
set -euo pipefail
cd "$(dirname "$0")/.."
programs=$(scripts/programs-dir.sh)

die() {
	echo "install: $*" >&2
	exit 1
}

have() { PATH=$PATH:/usr/sbin command -v "$1" >/dev/null || [[ $1 = /* && -e $1 ]]; }

# need_root COMMAND... stops a user who cannot become root, and says what to ask for.
need_root() {
	[ "$(id -u)" = 0 ] || have sudo || die "there is no sudo; have root run this, and then try again: $*"
}

as_root() {
	need_root "$@"
	if [ "$(id -u)" = 0 ]; then
		"$@"
	else
		sudo "$@"
	fi
}

# system_packages NAME... takes Debian's names; only Postgres is called otherwise elsewhere.
system_packages() {
	echo "install: $* from the system's package manager" >&2
	if have apt-get; then
		need_root "apt-get update && apt-get install $*"
		# One unreachable third-party source fails the update but not the install.
		as_root apt-get update -qq || true
		as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
			-o DPkg::Lock::Timeout=600 "$@" >/dev/null
	elif have dnf; then
		as_root dnf install -y "${@/#postgresql/postgresql-server}"
	elif have zypper; then
		as_root zypper install -y "${@/#postgresql/postgresql-server}"
	elif have pacman; then
		as_root pacman -S --needed --noconfirm "$@"
	elif have apk; then
		as_root apk add "$@"
	elif have brew; then
		brew install "${@/#postgresql/postgresql@17}"
	else
		die "no known package manager; install these yourself: $*"
	fi
}

# from_system PROGRAM:PACKAGE... also takes a program's whole path.
from_system() {
	local pair missing=()
	for pair; do
		have "${pair%:*}" || missing+=("${pair#*:}")
	done
	[ ${#missing[@]} = 0 ] || system_packages "${missing[@]}"
}

# from_conda FOLDER PACKAGE=VERSION...
from_conda() {
	local prefix=$programs/$1 spec verb=create missing=()
	shift
	for spec; do
		compgen -G "$prefix/conda-meta/${spec/=/-}-*.json" >/dev/null || missing+=("$spec")
	done
	[ ${#missing[@]} != 0 ] || return 0
	have micromamba || die "micromamba is not on the PATH, and ${missing[*]} come from conda-forge;" \
		"install it (https://mamba.readthedocs.io) and run this again"
	echo "install: ${missing[*]} from conda-forge into $programs" >&2
	[ ! -d "$prefix/conda-meta" ] || verb=install
	micromamba "$verb" -q -y -p "$prefix" --override-channels -c conda-forge "${missing[@]}" >/dev/null
}

# expose PROGRAM[:NAME]... links chosen programs only, so that conda's openssl and psql hide nobody's.
expose() {
	local pair
	mkdir -p "$programs/bin"
	for pair; do
		ln -sf "../conda/bin/${pair%:*}" "$programs/bin/${pair#*:}"
	done
}

# from_go MODULE NAME builds the tool that tools/MODULE/go.mod pins, again whenever that file changes.
from_go() {
	local built=$programs/$1.go.mod
	if [ -x "$programs/bin/$2" ] && cmp -s "tools/$1/go.mod" "$built"; then
		return
	fi
	echo "install: building $2 into $programs" >&2
	go build -C "tools/$1" -ldflags='-s -w' -o "$programs/bin/$2" tool
	cp "tools/$1/go.mod" "$built"
}

install_postgres() {
	if ! go run ./scripts/findpostgres >/dev/null 2>&1; then
		system_packages postgresql
		go run ./scripts/findpostgres >/dev/null
	fi
}

install_race() { from_system gcc:gcc /usr/include/stdlib.h:libc6-dev; }

install_lint() { from_system shellcheck:shellcheck; }

install_e2e() {
	from_system curl:curl openssl:openssl prometheus:prometheus promtool:prometheus pgbouncer:pgbouncer \
		chromium:chromium systemd-analyze:systemd keytool:default-jre-headless unshare:util-linux
	from_conda conda kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 \
		vault=2.0.1 kubernetes-helm=4.2.0 docker-compose=5.5.1 postgresql=18.6
	expose kube-apiserver kube-controller-manager kubeadm kubelet kubectl etcd:etcd-3.4 etcdctl \
		vault helm docker-compose postgres:postgres-18
	from_go etcd etcd-3.7
}

# The older Kubernetes is where the upgrade starts. Its kubeadm gives etcd flags that 3.7 no longer has.
install_lab() {
	install_e2e
	from_system systemd-nspawn:systemd-container containerd:containerd runc:runc ip:iproute2 iptables:iptables \
		haproxy:haproxy /usr/lib/cni/ptp:containernetworking-plugins
	from_conda kubernetes-1.33 kubernetes-server=1.33.4 kubernetes-node=1.33.4 kubernetes-client=1.33.4
	from_go etcd-3.6 etcd-3.6
}

install_bench() {
	from_conda conda vault=2.0.1
	expose vault
	from_go cfssl cfssl
}

[ $# != 0 ] || die "name one or more of: postgres race lint e2e lab bench"
for set; do
	have "install_$set" || die "no set is called $set; there are: postgres race lint e2e lab bench"
	"install_$set"
done
