#!/bin/sh
# Makes whichever secrets are missing and starts the stack. Run it again to upgrade, or after the
# service's own CA has been rotated.
set -eu
cd "$(dirname "$0")"
umask 077
mkdir -p secrets

# save NAME COMMAND... keeps a command's output, unless it fails. Compose mounts a secret with its
# mode and the containers are other users, so it is the folder that keeps people out.
save() {
	file=secrets/$1
	shift
	"$@" >"$file.new"
	chmod 644 "$file.new"
	mv "$file.new" "$file"
}

caserver() { docker compose exec -T caserver caserver "$@"; }

if [ ! -e .env ]; then
	database=$(openssl rand -hex 24)
	grafana=$(openssl rand -hex 24)
	printf 'POSTGRES_PASSWORD=%s\nGRAFANA_PASSWORD=%s\n' "$database" "$grafana" >.env
fi
[ -e secrets/master.key ] || save master.key openssl rand -base64 32

docker compose up --detach --build --wait caserver
[ -e secrets/viewer.token ] || save viewer.token caserver token create viewer --description prometheus
save trust.pem caserver service trust
docker compose up --detach --force-recreate prometheus grafana
echo "caserver is up. Keep a copy of $PWD/secrets/master.key on another machine."
