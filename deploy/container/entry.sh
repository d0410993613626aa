#!/bin/sh
# Starts a container's host: joins on the first start, then serves in the foreground.
# Its arguments go to `gpubus up`.
set -eu

fail() {
    printf 'error: %s\n  %s\n' "$1" "$2" >&2
    exit 2
}

# No service, and so no job, inherits the token.
token=${GPUBUS_TOKEN:-}
token_file=${GPUBUS_TOKEN_FILE:-}
unset GPUBUS_TOKEN GPUBUS_TOKEN_FILE

export GPUBUS_HOME="${GPUBUS_HOME:-/var/lib/gpubus/home}"
{ (umask 077 && mkdir -p "$GPUBUS_HOME") && [ -w "$GPUBUS_HOME" ]; } ||
    fail "cannot write in $GPUBUS_HOME." "Mount a volume there that user $(id -u) owns."

# A container gets a new host name whenever it is made, and every one of an image the same id.
id_file=$GPUBUS_HOME/machine-id
if [ -n "${GPUBUS_MACHINE_ID:-}" ]; then
    printf '%s\n' "$GPUBUS_MACHINE_ID" >"$id_file"
elif [ ! -s "$id_file" ]; then
    tr -d - </proc/sys/kernel/random/uuid >"$id_file"
fi
GPUBUS_MACHINE_ID=$(cat "$id_file")
export GPUBUS_MACHINE_ID

# Joining writes gpubus.toml last, so a join that was cut short is tried again.
if [ ! -e "$GPUBUS_HOME/gpubus.toml" ]; then
    if [ -n "$token" ] && [ -n "$token_file" ]; then
        fail "both GPUBUS_TOKEN and GPUBUS_TOKEN_FILE are set." "Drop one."
    elif [ -n "$token_file" ]; then
        token=$(cat -- "$token_file" 2>/dev/null) ||
            fail "cannot read $token_file." "Mount it so that user $(id -u) can read it."
    fi
    [ -n "$token" ] || fail "this host has not joined a cluster, and was given no token." \
        "Set GPUBUS_TOKEN or GPUBUS_TOKEN_FILE to one from: gpubus invite --host NAME"
    printf '%s\n' "$token" | gpubus join -
    # `join` leaves the services in the background. Unlike `down`, this spares a job that they
    # have been given already.
    python3 -P -m gpubus.cluster.deploy.resident stop
fi

exec gpubus up --foreground "$@"
