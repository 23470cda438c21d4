#!/usr/bin/env bash
# rdmaproxy perf and filecopy between two hosts.
# Safe on real hardware.
source tests/hw/scenario.sh

host=$(address_of 0)
perf=("$RP_BUILD/bin/rdmaproxy" perf)
check "perf send-bw" serve_and_connect 0 7611 "${perf[@]}" --listen "$host:7611" -- \
    "${perf[@]}" send-bw -s 8,20001 -n 50 --verify --connect "$host:7611"

# Both nodes make the same file, so that the receiver can check its copy.
seq 300000 >"$RP_SCRATCH/file"
receive() {
    "$RP_BUILD/bin/filecopy" receive "$host:7612" "$RP_SCRATCH/copy" &&
        cmp "$RP_SCRATCH/file" "$RP_SCRATCH/copy"
}
check filecopy serve_and_connect 0 7612 receive -- \
    "$RP_BUILD/bin/filecopy" send "$host:7612" "$RP_SCRATCH/file"
