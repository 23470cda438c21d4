#!/usr/bin/env bash
# Node 0 has a RoCE MTU of 1024 and node 1 of 4096.
source tests/hw/scenario.sh

[[ $RP_NODE == 0 ]] || ip link set rail0 mtu 4200
barrier resized

check "the smaller connects" with_peer 1 traffic 1
check "the larger connects" with_peer 0 traffic 1
