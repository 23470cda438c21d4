#!/usr/bin/env bash
# The ping-pong, the file copy and `rdmaproxy perf` between two nodes.
# Safe on real hardware.
source tests/hw/scenario.sh

bin=$RP_BUILD/bin
host=$(address_of 0)

# copy PORT BYTES. Both nodes make the same file, so the receiver can compare.
copy() {
    seq "$2" | head -c "$2" >"$RP_SCRATCH/original"
    serve_and_connect 0 "$1" "$bin/filecopy" receive "$host:$1" "$RP_SCRATCH/copy" -- \
        "$bin/filecopy" send "$host:$1" "$RP_SCRATCH/original" || return
    [[ $RP_NODE == 1 ]] || cmp "$RP_SCRATCH/original" "$RP_SCRATCH/copy"
}

check pingpong serve_and_connect 0 7470 "$bin/pingpong" --listen "$host:7470" -- \
    "$bin/pingpong" "$host:7470"
check "filecopy, empty" copy 7471 0
check "filecopy, odd size" copy 7472 3000001
check perf serve_and_connect 0 7473 "$bin/rdmaproxy" perf send-bw --listen "$host:7473" -- \
    "$bin/rdmaproxy" perf send-bw --connect "$host:7473" -n 20 --verify
