#!/bin/sh
# Prints the folder, outside the checkout, whose bin/ holds what install.sh fetches or builds.
# Root's is not under its home, because Postgres runs as another account and must reach it.
if [ "$(id -u)" = 0 ]; then
	echo /var/cache/caserver-programs
else
	echo "${XDG_CACHE_HOME:-$HOME/.cache}/caserver-programs"
fi
