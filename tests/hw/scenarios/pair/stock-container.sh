#!/usr/bin/env bash
# Stock rping and ib_write_bw, with no privilege, no network and no device node, reach stock peers
# on the other node through `rdmaproxy run` and rdmaproxyd.
# Safe on real hardware.
source tests/hw/scenario.sh

nobody=65534
((EUID == 0)) || skip "confining the programs needs root"
command -v ib_write_bw >/dev/null || skip "perftest is not installed"
layer=$(cd "$RP_BUILD" && find lib* -name librdmaproxy-verbs.so)
[[ -n $layer ]] || skip "the build has no librdmaproxy-verbs.so"
host=$(address_of 0 | tr -d '[]')
far=$(address_of 1 | tr -d '[]')

# Runs inside the new namespaces: hides the adapter, drops root, and proves both before it goes on.
# shellcheck disable=SC2016
inside='
    mount -t tmpfs none /dev && mount -t tmpfs none /sys &&
    exec setpriv --reuid='$nobody' --regid='$nobody' --clear-groups --no-new-privs sh -ec "
        test \$(id -u) != 0; test ! -e /dev/infiniband; test \$(grep -c : /proc/net/dev) = 1
        exec \"\$@\"" sh "$@"'

confined() {
    RDMAPROXY_LOG=warn RDMAPROXY_PROXY=$folder/socket \
        unshare --pid --ipc --mount --net --fork --kill-child --mount-proc \
        sh -c "$inside" sh "$folder/bin/rdmaproxy" run -d "proxy:$RDMAPROXY_DEVICE" -- "$@"
}

if [[ ${RP_NODE:-0} == 0 ]]; then
    folder=$(mktemp -d /tmp/rdmaproxy-test.XXXXXX)
    (cd "$RP_BUILD" && cp --parents bin/rdmaproxy "$layer" "$folder")
    chmod -R a+rX "$folder"
    RDMAPROXY_ALLOW_USERS=$nobody "$RP_BUILD/bin/rdmaproxyd" --socket "$folder/socket" \
        --device "$RDMAPROXY_DEVICE" >"$folder/output" &
    daemon=$!
    while_running "$daemon" grep -q ready "$folder/output"
fi

check "a confined rping client" \
    serve_and_connect 1 7421 rping -s -V -a "$far" -p 7421 -C 10 -S 5000 -- \
    confined rping -c -V -a "$far" -p 7421 -C 10 -S 5000
check "a confined rping server" \
    serve_and_connect 0 7422 confined rping -s -V -a "$host" -p 7422 -C 10 -S 5000 -- \
    rping -c -V -a "$host" -p 7422 -C 10 -S 5000

# With -R, perftest needs no TCP connection. It cannot be the confined server here: a stock client
# connects a second time without waiting for the listener, and crashes if it comes first. With -b
# the confined program is a target all the same.
bandwidth=(ib_write_bw -R -b -F -n 20 -s 8192)
check "a confined ib_write_bw client, writing and written to" \
    serve_and_connect 1 7423 "${bandwidth[@]}" -d "$RDMAPROXY_DEVICE" -p 7423 -- \
    confined "${bandwidth[@]}" -p 7423 "$far"

if [[ ${RP_NODE:-0} == 0 ]]; then
    kill "$daemon"
    check "the daemon stops cleanly" wait "$daemon"
    rm -r "$folder"
fi
