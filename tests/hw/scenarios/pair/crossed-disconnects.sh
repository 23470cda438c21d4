#!/usr/bin/env bash
# Both sides disconnect at once, on a wire so slow that their requests pass each other.
source tests/hw/scenario.sh

export RDMAPROXY_ACK_TIMEOUT=2s
tc qdisc replace dev rail0 root netem delay 200ms
with_peer 0 crossed 2
