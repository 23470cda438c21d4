#!/usr/bin/env bash
# A client with no privilege, no network and no device node reaches stock rping through rdmaproxyd.
# Safe on real hardware.
# Also on siw.
source tests/hw/scenario.sh

nobody=65534
((EUID == 0)) || skip "confining the client needs root"
host=$(address_of 0 | tr -d '[]')
far=$(address_of 1 | tr -d '[]')

# Runs inside the new namespaces: hides the adapter, drops root, and proves both before it goes on.
# shellcheck disable=SC2016
inside='
    mount -t tmpfs none /dev && mount -t tmpfs none /sys &&
    exec setpriv --reuid='$nobody' --regid='$nobody' --clear-groups --no-new-privs sh -ec "
        test \$\$ = 1; test \$(id -u) != 0; test ! -e /dev/infiniband
        test \$(grep -c : /proc/net/dev) = 1
        exec \"\$@\"" sh "$@"'

confined() {
    RDMAPROXY_DEVICE=proxy:$RDMAPROXY_DEVICE RDMAPROXY_PROXY=$folder/socket \
        unshare --pid --ipc --mount --net --fork --kill-child --mount-proc \
        sh -c "$inside" sh "$folder/rping" "$@"
}

if [[ ${RP_NODE:-0} == 0 ]]; then
    folder=$(mktemp -d /tmp/rdmaproxy-test.XXXXXX)
    chmod 755 "$folder"
    cp "$RP_BUILD/bin/rping" "$folder"
    RDMAPROXY_ALLOW_USERS=$nobody "$RP_BUILD/bin/rdmaproxyd" --socket "$folder/socket" \
        --device "$RDMAPROXY_DEVICE" >"$folder/output" &
    daemon=$!
    while_running "$daemon" grep -q ready "$folder/output"
fi

check "a confined client, and stock rping as the server" \
    serve_and_connect 1 7411 rping -s -V -a "$far" -p 7411 -S 5000 -- \
    confined -c -a "$far" -p 7411 -C 10 -S 5000
check "a confined server, and stock rping as the client" \
    serve_and_connect 0 7412 confined -s -a "$host" -p 7412 -- \
    rping -c -V -a "$host" -p 7412 -C 10 -S 5000

if [[ ${RP_NODE:-0} == 0 ]]; then
    kill "$daemon"
    check "the daemon stops cleanly" wait "$daemon"
    rm -r "$folder"
fi
