#!/usr/bin/env bash
# Set-up, every operation and teardown between two nodes, in both directions.
# Safe on real hardware.
source tests/hw/scenario.sh

check "node 0 listens" with_peer 0 traffic 3
check "node 1 listens" with_peer 1 traffic 3
