#!/usr/bin/env bash
# The conformance suite, with its model test, on the device as rdmaproxyd lends it.
# Safe on real hardware.
# Also on siw.
exec tests/support/with-device "proxy:$RDMAPROXY_DEVICE" \
    "$RP_BUILD/tests/bin/conformance" --junit "$RP_JUNIT"
