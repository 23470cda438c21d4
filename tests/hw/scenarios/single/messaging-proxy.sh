#!/usr/bin/env bash
# Channels and streams on the device as rdmaproxyd lends it.
# Safe on real hardware.
# Also on siw.
source tests/hw/scenario.sh
[[ ${RP_DRIVER:-} != rxe ]] || skip "to save time, guests run it only on siw, which is stricter"

exec tests/support/with-device "proxy:$RDMAPROXY_DEVICE" \
    "$RP_BUILD/tests/bin/messaging" --rounds 8 --junit "$RP_JUNIT"
