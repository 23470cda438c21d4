#!/usr/bin/env bash
# Each test of `rdmaproxy perf`, with every byte checked.
# Safe on real hardware.
source tests/hw/scenario.sh

perf() {
    check "$*" "$RP_BUILD/bin/rdmaproxy" perf "$@" -d "$RDMAPROXY_DEVICE" --verify
}

for test in send-lat write-lat read-lat atomic-lat msg-lat; do
    perf "$test" -n 50
done
perf send-bw -n 200
for test in write-bw read-bw msg-bw stream-bw; do
    perf "$test" -n 20 -s 1,65537
done
perf write-bw -n 20 --mem malloc --wait sleep --qps 3
