#!/usr/bin/env bash
# Channels and streams, with fewer rounds of the random cases.
# Safe on real hardware.
# Also on siw.
exec "$RP_BUILD/tests/bin/messaging" --rounds 8 --junit "$RP_JUNIT"
