# shellcheck shell=bash
# What scenarios share. docs/test-suites.md says how to write one.
set -euo pipefail

skip() {
    echo "$*"
    exit 77
}

# check NAME COMMAND...: one case of the report. The scenario goes on, and fails in the end.
failures=0
check() {
    echo "--- $1"
    if "${@:2}"; then
        echo "case passed: $1"
    else
        echo "case failed: $1"
        failures=$((failures + 1))
    fi
}
trap '(($? == 0 && failures > 0)) && exit 1' EXIT

# while_running PID COMMAND...: retries COMMAND until it succeeds, or the process has ended.
while_running() {
    until "${@:2}"; do
        kill -0 "$1" 2>/dev/null || return 1
        sleep 0.1
    done
}

# listening PORT: through the RDMA connection manager, or on TCP.
listening() {
    [[ $(rdma resource show cm_id) =~ LISTEN[^$'\n']*:$1 || -n $(ss -Hltn "sport = :$1") ]]
}

# address_of NODE: its address on the first rail.
address_of() {
    if [[ $1 == "$RP_NODE" ]]; then echo "$RP_TEST_HOST"; else echo "$RP_PEER_HOST"; fi
}

# serve_and_connect NODE PORT SERVER... -- CLIENT...
# NODE runs SERVER. Once that listens on PORT the other node runs CLIENT, or this one if it is alone.
meetings=0
serve_and_connect() {
    local node=$1 port=$2 server=() pid status=0
    shift 2
    while [[ $1 != -- ]]; do
        server+=("$1")
        shift
    done
    shift
    meetings=$((meetings + 1))

    if [[ $node != "${RP_NODE:-0}" ]]; then
        barrier "listening.$meetings" && "$@" || status=$?
        barrier "done.$meetings" "$status"
        return
    fi
    "${server[@]}" &
    pid=$!
    while_running "$pid" listening "$port" || true
    if [[ -z ${RP_PEER_HOST:-} ]]; then
        "$@" || status=$?
    else
        barrier "listening.$meetings" && barrier "done.$meetings" || status=$?
    fi
    ((status == 0)) || kill "$pid" 2>/dev/null
    wait "$pid" && return "$status"
}

# with_peer NODE TEST ROUNDS: a test of peer.c, with NODE listening.
with_peer() {
    local port=$((7500 + meetings)) address
    address=$(address_of "$1"):$port
    serve_and_connect "$1" "$port" peer_listens "$2" "$address" "$3" -- \
        peer_connects "$2" "$address" "$3"
}

peer_listens() {
    local status=0
    "$RP_BUILD/tests/bin/hw_peer" "$1" listen "$2" "$3" </dev/null || status=$?
    barrier "served.$meetings" "$status"
}

peer_connects() {
    barrier "served.$meetings" | "$RP_BUILD/tests/bin/hw_peer" "$1" connect "$2" "$3"
}
