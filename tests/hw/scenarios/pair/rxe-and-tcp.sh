#!/usr/bin/env bash
# A channel moves from rxe0 to the tcp device, on the second rail, and back. Every byte is checked.
second_device=tcp
source tests/hw/scenarios/pair/two-rails.sh
