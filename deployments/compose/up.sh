#!/bin/sh
# Makes whichever secrets are missing and starts the stack. Run it again to upgrade, or after the
# service's own CA has been rotated. With secrets/master.key in place, `up.sh restore <BACKUP` fills
# an empty database first.
set -eu
cd "$(dirname "$0")"
umask 077
mkdir -p secrets

case "$*" in
"") ;;
restore)
	if [ ! -e secrets/master.key ]; then
		echo "A restore needs the backup's master key. Copy it to $PWD/secrets/master.key, with mode 644." >&2
		exit 1
	fi
	;;
*)
	echo "usage: up.sh, or up.sh restore <BACKUP" >&2
	exit 2
	;;
esac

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
one_off() { docker compose run --rm -T caserver "$@"; }

if [ ! -e .env ]; then
	database=$(openssl rand -hex 24)
	grafana=$(openssl rand -hex 24)
	printf 'POSTGRES_PASSWORD=%s\nGRAFANA_PASSWORD=%s\n' "$database" "$grafana" >.env
fi
# Only a new master key gets a new CA. The marker carries that over a first run that fails halfway.
if [ ! -e secrets/master.key ]; then
	touch secrets/init-pending
	save master.key openssl rand -base64 32
fi

docker compose build caserver </dev/null
if [ "$*" = restore ]; then
	one_off restore -
elif [ -e secrets/init-pending ]; then
	# Docker keeps a container's output as its log, so the token goes only to the state volume.
	one_off init --quiet
fi
rm -f secrets/init-pending

docker compose up --detach --wait caserver
# A backup has no admin.token, which the commands below need. The output of exec is not logged.
if [ "$*" = restore ]; then
	caserver recover-admin >/dev/null
fi
[ -e secrets/viewer.token ] || save viewer.token caserver token create viewer --description prometheus
save trust.pem caserver service trust
docker compose up --detach --force-recreate prometheus grafana
echo "caserver is up. Keep a copy of $PWD/secrets/master.key on another machine."
