#!/usr/bin/env bash
# The installed unit, under a systemd of its own, serves the users that its settings allow.
source tests/hw/scenario.sh
[[ -n ${RP_NODES:-} ]] || skip "it installs files and adds users, so it runs only in a guest"

install -D "$RP_BUILD"/bin/{rdmaproxy,rdmaproxyd} -t /usr/local/bin
systemd-sysusers "$PWD/dist/rdmaproxyd.sysusers"
systemd-sysusers --inline 'g rdma-users -' 'u insider -' 'm insider rdma-users' 'u outsider -'

# The host's own units would run its boot, so this systemd sees only ours and empty targets.
units=/run/test-units
mkdir -p $units/rdmaproxyd.service.d
cp dist/rdmaproxyd.service $units
printf '[Service]\nStandardOutput=append:/run/rdmaproxyd.log\n' >$units/rdmaproxyd.service.d/log.conf
for target in default sysinit basic shutdown; do
    printf '[Unit]\nDefaultDependencies=no\n' >$units/$target.target
done
container=test SYSTEMD_UNIT_PATH=$units SYSTEMD_GENERATOR_PATH=$units/none \
    unshare --pid --mount --cgroup --fork --kill-child --mount-proc sh -c '
        mount --make-rshared / && umount /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup &&
        exec /lib/systemd/systemd' &
namespace=$!
while_running $namespace test -S /run/systemd/private
read -r systemd </proc/$namespace/task/$namespace/children || true

systemctl() {
    nsenter --target "$systemd" --pid --mount systemctl "$@"
}

# start_with SETTING...
start_with() {
    printf '%s\n' "$@" >/etc/rdmaproxyd.conf
    systemctl daemon-reload && systemctl restart rdmaproxyd
}

# serves USER
serves() {
    setpriv --reuid="$1" --regid="$(id -g "$1")" --init-groups \
        /usr/local/bin/rdmaproxy perf write-bw -d "proxy:$RDMAPROXY_DEVICE" -s 4097 -n 20 --verify
}

# refuses USER MESSAGE
refuses() {
    ! serves "$1" &>"$RP_SCRATCH/refusal" && grep "$2" "$RP_SCRATCH/refusal"
}

runs_as_its_own_user() {
    [[ $(stat -c %U /run/rdmaproxy/rdmaproxyd.sock) == rdmaproxy ]]
}

check "it starts" start_with 'allow_users root,nobody'
check "it runs as its own user" runs_as_its_own_user
check "it serves root" serves root
check "it serves a listed user" serves nobody
check "it refuses another user" refuses outsider allow_users
check "it reloads" systemctl reload rdmaproxyd
folder=$(stat -c %i /run/rdmaproxy)

printf '[Service]\nSupplementaryGroups=rdma-users\n' >$units/rdmaproxyd.service.d/group.conf
check "it restarts with a socket group" \
    start_with 'allow_groups rdma-users' 'socket_group rdma-users' 'socket_mode 0660'
check "it serves a member of the group" serves insider
check "the socket keeps others out" refuses nobody socket_mode
check "the folder that containers mount is the same" test "$(stat -c %i /run/rdmaproxy)" = "$folder"
check "it stops" systemctl stop rdmaproxyd
check "it stopped cleanly" test "$(systemctl show --value -p Result rdmaproxyd)" = success

kill -KILL "$systemd"
cat /run/rdmaproxyd.log
