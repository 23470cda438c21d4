#!/usr/bin/env bash
# The conformance suite, with its model test.
# Safe on real hardware.
# Also on siw.
exec "$RP_BUILD/tests/bin/conformance" --junit "$RP_JUNIT"
