#!/usr/bin/env bash
# Node 1 loses power in the middle of a transfer. Node 0 must get errors and release everything.
source tests/hw/scenario.sh

address=$(address_of 1):7499
if [[ $RP_NODE == 0 ]]; then
    barrier listening
    exec "$RP_BUILD/tests/bin/hw_peer" orphan connect "$address" 1
fi

"$RP_BUILD/tests/bin/hw_peer" orphan listen "$address" 1 >"$RP_SCRATCH/output" &
while_running $! listening 7499
barrier listening
while_running $! grep -q 'traffic flows' "$RP_SCRATCH/output"
power-off
