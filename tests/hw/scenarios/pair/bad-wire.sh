#!/usr/bin/env bash
# Set-up, data and teardown while the wire loses, repeats or reorders 5% of the packets each way.
source tests/hw/scenario.sh

# disturbed NETEM-OPTION...
disturbed() {
    tc qdisc replace dev rail0 root netem "$@" && with_peer 0 lossy 2 || return
    tc -s qdisc show dev rail0
    tc qdisc delete dev rail0 root
}

check loss disturbed loss 5%
check duplication disturbed duplicate 5%
# netem lets the chosen packets overtake those that it is delaying.
check reordering disturbed delay 3ms reorder 5%
check "all three" disturbed loss 5% duplicate 5% delay 3ms reorder 5%
