#!/usr/bin/env bash
# Every test of rdmaproxy perf with a peer of its own, and the examples.
# Safe on real hardware.
source tests/hw/scenario.sh

perf() {
    "$RP_BUILD/bin/rdmaproxy" perf "$@" -d "$RDMAPROXY_DEVICE" --verify
}

for test in send-lat write-lat read-lat atomic-lat msg-lat; do
    check "perf $test" perf "$test" -n 50
done
for test in send-bw write-bw read-bw msg-bw stream-bw; do
    check "perf $test" perf "$test" -n 50 -s 1,20001 --mem malloc
done
check "perf write-lat, asleep" perf write-lat -n 50 --wait sleep

examples=$RP_BUILD/bin
check pingpong serve_and_connect 0 7601 "$examples/pingpong" --listen "$RP_TEST_HOST:7601" -- \
    "$examples/pingpong" "$RP_TEST_HOST:7601"

head -c 5000001 /dev/urandom >"$RP_SCRATCH/file"
check filecopy serve_and_connect 0 7602 \
    "$examples/filecopy" receive "$RP_TEST_HOST:7602" "$RP_SCRATCH/copy" -- \
    "$examples/filecopy" send "$RP_TEST_HOST:7602" "$RP_SCRATCH/file"
check "the copy is identical" cmp "$RP_SCRATCH/file" "$RP_SCRATCH/copy"

use_store() {
    local answers
    answers=$(printf 'put a one\nget a\n' | "$examples/kvstore" connect "$RP_TEST_HOST:7603")
    [[ $answers == $'stored\nvalue one' ]]
}
"$examples/kvstore" serve "$RP_TEST_HOST:7603" &
while_running $! listening 7603 || true
check kvstore use_store
kill $!
check "kvstore stops cleanly" wait $!
