#!/usr/bin/env bash
# The guest's clock keeps pace with the host's. Every timeout in the other scenarios relies on that.
source tests/hw/scenario.sh
[[ -n ${RP_NODES:-} ]] || skip "it compares a guest with its host"

# A new file in the shared folder is stamped by the host.
host_us() {
    : >"$RP_SHARED/clock.$1"
    stat -c %.6Y "$RP_SHARED/clock.$1" | tr -d .
}

# Each reading of the host lies between two of the guest, so a stall only widens the bounds.
outer=${EPOCHREALTIME/./}
host=$(host_us first)
inner=${EPOCHREALTIME/./}
sleep 3
inner=$((${EPOCHREALTIME/./} - inner))
host=$(($(host_us second) - host))
outer=$((${EPOCHREALTIME/./} - outer))

echo "$host us passed on the host, and between $inner and $outer us in the guest"
check "the clock is not fast" test $((inner * 98 / 100)) -le "$host"
check "the clock is not slow" test $((outer * 102 / 100)) -ge "$host"
