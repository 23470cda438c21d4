#!/usr/bin/env bash
# rdmaproxy info and watch on a kernel device that arrives, loses its port and leaves.
# shellcheck source=tests/hw/scenario.sh
. tests/hw/scenario.sh
[[ -n ${RP_NODES:-} ]] || skip "it adds and removes devices, so it runs only in a guest"

events=$RP_SCRATCH/events

info_shows() {
    grep -q "$1" <<<"$("$RP_BUILD/bin/rdmaproxy" info -d rxe0)"
}

has_printed() {
    (($(grep -c "\"device\":\"rxe9\".*\"RP_EVENT_$1\"" "$events") == $2))
}

# prints EVENT COUNT: watch comes to have printed the event that many times.
prints() {
    while_running "$watch" has_printed "$@"
}

has_opened() {
    (($(find "/proc/$watch/fd" -lname '/dev/infiniband/uverbs*' | wc -l) >= $1))
}

check "info shows the port" info_shows "port 1: active, Ethernet"
check "info shows the address" info_shows "::ffff:$RP_TEST_HOST (RoCE v2)"

ip link add spare type veth peer name spare-peer
ip link set spare up
ip link set spare-peer up
"$RP_BUILD/bin/rdmaproxy" watch --json >"$events" &
watch=$!
while_running "$watch" has_opened 1

for round in 1 2; do
    rdma link add rxe9 type rxe netdev spare
    check "arrival $round" prints DEVICE_ADDED "$round"
    if ((round == 1)); then
        while_running "$watch" has_opened 2
        sleep 1 # It still has to ask the open device for its events.
        ip link set spare down
        check "port down" while_running "$watch" grep -q 'rxe9.*PORT_ERR' "$events"
        ip link set spare up
        check "port up" while_running "$watch" grep -q 'rxe9.*PORT_ACTIVE' "$events"
    fi
    rdma link delete rxe9
    check "removal $round" prints DEVICE_REMOVED "$round"
    sleep 1 # A device that returns between two listings is not seen to.
done

kill "$watch"
check "watch stops on a signal" wait "$watch"
check "each removal came once" has_printed DEVICE_REMOVED 2
ip link delete spare
cat "$events"
