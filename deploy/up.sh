#!/bin/sh
# Makes the secrets that .env lacks, then starts Observer, PostgreSQL, Prometheus and Grafana.
set -eu
cd "$(dirname "$0")/.."

secrets="OBSERVER_TOKEN OBSERVER_WRITE_TOKEN OBSERVER_READ_TOKEN POSTGRES_PASSWORD GRAFANA_PASSWORD"
latest_postgres_major=18

case "$*" in
"" | --secrets-only) ;;
*)
    echo "usage: deploy/up.sh [--secrets-only]" >&2
    exit 2
    ;;
esac

has_setting() {
    # Only a byte-order mark, spaces or `export` may stand before the name. An empty value counts as none.
    LC_ALL=C grep -Eq "^[^#A-Za-z0-9_]*(export +)?$1 *= *[\"']?[^\"'[:space:]]" .env
}

add_missing_setting() {
    if ! has_setting "$1"; then
        [ -z "$(tail -c 1 .env)" ] || echo >>.env
        echo "$1=$2" >>.env
    fi
}

(umask 077 && touch .env)
chmod 600 .env
# With a password there may be a volume already, which keeps the major version that made it.
has_setting POSTGRES_PASSWORD || add_missing_setting POSTGRES_MAJOR "$latest_postgres_major"
for name in $secrets; do
    value=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
    add_missing_setting "$name" "$value"
done
[ $# -eq 0 ] || exit 0

if docker compose version >/dev/null 2>&1; then
    compose="docker compose"
elif command -v docker-compose >/dev/null; then
    compose=docker-compose
else
    echo "Docker Compose is not installed: see https://docs.docker.com/compose/install/" >&2
    exit 1
fi

# Earlier versions lack `up --wait`, or fail it when a one-shot service exits.
version=$($compose version --short)
case "${version#v}" in
1.* | 2.[0-6].*)
    echo "Docker Compose 2.7 or later is required, but \`$compose\` is $version: see https://docs.docker.com/compose/install/" >&2
    exit 1
    ;;
esac

# Compose prefers the shell's variables to .env, and this shell's OBSERVER_TOKEN may be another server's.
unset $secrets POSTGRES_MAJOR
# The containers' users must be able to read these, whatever the checkout's umask was.
chmod -R a+rX deploy/prometheus deploy/grafana
$compose up --build --detach --wait

echo "Observer    http://$($compose port observer 8470)  (OBSERVER_TOKEN in .env; give jobs OBSERVER_WRITE_TOKEN)"
echo "Grafana     http://$($compose port grafana 3000)  (user admin, GRAFANA_PASSWORD in .env)"
echo "Prometheus  http://$($compose port prometheus 9090)  (user observer, OBSERVER_READ_TOKEN in .env)"
