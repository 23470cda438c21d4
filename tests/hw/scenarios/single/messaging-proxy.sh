#!/usr/bin/env bash
# Channels and streams on the device as rdmaproxyd lends it.
# Safe on real hardware.
# Also on siw.
exec tests/support/with-device "proxy:$RDMAPROXY_DEVICE" \
    "$RP_BUILD/tests/bin/messaging" --rounds 8 --junit "$RP_JUNIT"
