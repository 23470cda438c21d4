#!/usr/bin/env bash
# A channel carries two-way traffic, with every byte checked, while each rail goes down in turn:
# first at the end that dials, then at the end that listens.
source tests/hw/scenario.sh

second=${second_device:-rxe1}

if [[ $RP_NODE == 1 ]]; then
    coproc END { exec "$RP_BUILD/tests/bin/two_rails" listen "rxe0,$second" \
        "rxe0@$RP_TEST_HOST:7498,$second@$RP_TEST_HOST1:7497"; }
    while_running "$END_PID" listening 7497
    barrier listening
else
    # With both rails up, one stall of a guest is enough to move the channel to the second.
    ip link set rail1 down
    barrier listening
    coproc END { exec "$RP_BUILD/tests/bin/two_rails" connect "rxe0,$second" \
        "rxe0@$RP_PEER_HOST:7498,$second@$RP_PEER_HOST1:7497"; }
fi
pid=$END_PID commands=${END[1]}
exec {answers}<&"${END[0]}"

# flows_on DEVICE STEP
flows_on() {
    echo "$1" >&"$commands"
    read -r -u "$answers" answer
    echo "$answer"
    barrier "$2"
}

flows_on rxe0 at-first
[[ $RP_NODE == 1 ]] || { ip link set rail1 up && ip link set rail0 down; }
flows_on "$second" without-rail0
[[ $RP_NODE == 1 ]] || ip link set rail0 up
barrier rail0-is-back
[[ $RP_NODE == 0 ]] || ip link set rail1 down
flows_on rxe0 without-rail1
[[ $RP_NODE == 0 ]] || ip link set rail1 up

exec {commands}>&-
read -r -u "$answers" sent received resumes
wait "$pid"
echo "sent $sent messages, received $received, resumed $resumes times"
echo "$sent" >"$RP_SHARED/two-rails.$RP_NODE"
barrier counted
((received == $(<"$RP_SHARED/two-rails.$((1 - RP_NODE))") && resumes >= 2))
