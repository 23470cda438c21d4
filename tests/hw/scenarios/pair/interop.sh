#!/usr/bin/env bash
# Our examples against rdma-core's own rping and ibv_rc_pingpong, in both roles.
# Safe on real hardware.
source tests/hw/scenario.sh

# ibv_rc_pingpong must be told a GID on RoCE. This picks RoCE v2 over IPv4, as the library does.
stock_pingpong=(ibv_rc_pingpong -c -d "$RDMAPROXY_DEVICE")
index=$(ibv_devinfo -v -d "$RDMAPROXY_DEVICE" | sed -n 's/.*GID\[ *\([0-9]*\)\].*::ffff:.*v2/\1/p')
[[ -z $index ]] || stock_pingpong+=(-g "${index%%$'\n'*}")
host=$(address_of 0 | tr -d '[]')

check "rping: our server" serve_and_connect 0 7401 "$RP_BUILD/bin/rping" -s -a "$host" -p 7401 -- \
    rping -c -V -a "$host" -p 7401 -C 10 -S 5000
check "rping: our client" serve_and_connect 0 7402 rping -s -V -a "$host" -p 7402 -S 5000 -- \
    "$RP_BUILD/bin/rping" -c -a "$host" -p 7402 -C 10 -S 5000

sizes=(-n 20 -s 5000 -m 1024)
check "ibv_rc_pingpong: our server" serve_and_connect 0 7403 \
    "$RP_BUILD/bin/rc_pingpong" "${sizes[@]}" -p 7403 -a "$host" -- \
    "${stock_pingpong[@]}" "${sizes[@]}" -p 7403 "$host"
check "ibv_rc_pingpong: our client" serve_and_connect 0 7404 \
    "${stock_pingpong[@]}" "${sizes[@]}" -p 7404 -- \
    "$RP_BUILD/bin/rc_pingpong" "${sizes[@]}" -p 7404 "$host"
