#!/usr/bin/env bash
# Programs of the first release move data through today's daemon on a real driver.
source tests/hw/scenario.sh
released=build-released/14eb7ce/build
[[ -x $released/tests/bin/conformance ]] || skip "tests/checks/releases.sh has not built the release"

exec tests/support/with-device "proxy:$RDMAPROXY_DEVICE" $released/tests/bin/conformance \
    --junit "$RP_JUNIT" 'transfer.*' 'atomic.*' 'srq.*' 'datagram.*' 'connection.*'
