#!/usr/bin/env bash
# rdmaproxy perf with long messages, several QPs, channels and streams, and every byte checked.
# Safe on real hardware.
# Also on siw.
source tests/hw/scenario.sh

perf() {
    check "$*" "$RP_BUILD/bin/rdmaproxy" perf "$@" -d "$RDMAPROXY_DEVICE" --verify
}

perf send-bw -n 200
perf write-bw -n 20 --qps 3
perf msg-lat -n 50
perf msg-bw -n 20 -s 1,65537
perf stream-bw -n 20 -s 1,65537
