#!/usr/bin/env bash
# Usage: libcs.sh
#
# Builds the library and the tools, verbs backend included, against musl and against glibc 2.28, and
# moves data with each build. The old glibc comes from conda-forge, so that part needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."

# build_and_run NAME COMPILER FLAGS
build_and_run() {
    local folder=$PWD/build-$1 device
    # Neither libc's compiler looks in /usr/include, where the kernel's and rdma-core's headers are.
    mkdir -p "$folder/headers"
    ln -sfn /usr/include/{linux,asm-generic,infiniband,rdma,"$(cc -print-multiarch)"/asm} \
        "$folder/headers"
    cmake -B "$folder" -G Ninja -DCMAKE_C_COMPILER="$2" -DCMAKE_BUILD_TYPE=None \
        -DCMAKE_C_FLAGS="-O1 -idirafter $folder/headers $3" -DRDMAPROXY_WERROR=ON \
        -DRDMAPROXY_WITH_IB=ON -DRDMAPROXY_BUILD_TESTS=OFF --log-level=WARNING >/dev/null
    ninja -C "$folder" --quiet -k 0 rdmaproxy_tool rdmaproxyd | sed '/^ninja: \(Entering\|no work\)/d'
    for device in shm proxy:shm; do
        for test in write-bw msg-bw; do
            tests/support/with-device "$device" "$folder/bin/rdmaproxy" perf $test -s 65537 -n 50 \
                --verify >/dev/null
        done
    done
    echo "$1: the library and the tools build, and move data"
}

build_and_run musl musl-gcc ""
# musl's loader does not search where Debian keeps rdma-core, so this is a host without it.
build-musl/bin/rdmaproxy info | grep -A1 'libibverbs'

if ! command -v micromamba >/dev/null; then
    echo "glibc-2.28: skipped, because micromamba is not installed"
    exit
fi
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/rdmaproxy/glibc-2.28
sysroot=$prefix/x86_64-conda-linux-gnu/sysroot
[[ -d $sysroot ]] ||
    micromamba create -q -y -p "$prefix" -c conda-forge sysroot_linux-64=2.28 >/dev/null
build_and_run glibc-2.28 cc "--sysroot=$sysroot -B$sysroot/usr/lib64"
newest=$(objdump -T build-glibc-2.28/bin/* | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -n 1)
echo "The newest symbol version that they need is $newest."
[[ $(printf '%s\n' "$newest" GLIBC_2.28 | sort -V | tail -n 1) == GLIBC_2.28 ]]
