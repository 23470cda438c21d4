#!/usr/bin/env bash
# Usage: packaging.sh [BUILD-FOLDER]
#
# Uses the project in each way that docs/install.md offers, from outside the checkout and without
# changing the system. The build folder must be built.
set -euo pipefail
cd "$(dirname "$0")/../.."
build=$(realpath "${1:-build}")
scratch=$(mktemp -d /tmp/rdmaproxy-packaging.XXXXXX)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$scratch"' EXIT
trap 'echo "$0:$LINENO: failed: $BASH_COMMAND" >&2' ERR
set -E

quietly() {
    "$@" &>"$scratch/log" || { cat "$scratch/log" && false; }
}

# consume NAME CMAKE-OPTION...
consume() {
    local folder=$scratch/consumer-$1
    quietly cmake -S "$scratch/consumer" -B "$folder" -G Ninja "${@:2}"
    quietly cmake --build "$folder" --parallel "$(nproc)"
    "$folder/in_c"
    "$folder/in_cxx"
}

# use_installed NAME PREFIX
use_installed() {
    local pc flags
    consume "$1" -DWAY=find_package -DCMAKE_PREFIX_PATH="$2"
    pc=$(find "$2" -name rdmaproxy.pc)
    read -ra flags < <(PKG_CONFIG_LIBDIR=${pc%/*} pkg-config --cflags --libs rdmaproxy)
    for compiler in cc 'c++ -x c++'; do
        $compiler "$scratch/consumer/main.c" "${flags[@]}" -o "$scratch/program"
        LD_LIBRARY_PATH=${pc%/*/*} "$scratch/program"
    done
    if [[ -f ${pc%/*/*}/librdmaproxy.a ]]; then
        read -ra flags < <(PKG_CONFIG_LIBDIR=${pc%/*} pkg-config --static --cflags --libs rdmaproxy)
        quietly cc -static "$scratch/consumer/main.c" "${flags[@]}" -o "$scratch/program"
        "$scratch/program"
    fi
    [[ $(readelf -d "$2"/bin/*) != *libibverbs* ]]
    [[ $1 == *without-verbs ]] || run_stock_program "$2"
    quietly python3 -B tests/checks/doc_links.py "$2/share/doc/rdmaproxy"
    run_tools "$2"
    echo "$1: find_package and pkg-config work in C and C++, and the tools move data"
}

# run_stock_program PREFIX: the library that `run` preloads must be the one under PREFIX.
run_stock_program() {
    [[ $("$1/bin/rdmaproxy" run -- ibv_devinfo) == *rp0*PORT_ACTIVE* ]]
    [[ $("$1/bin/rdmaproxy" run -- cat /proc/self/maps) == *" $1/"*librdmaproxy-verbs.so* ]]
}

# run_tools PREFIX
run_tools() {
    for tool in rdmaproxy rdmaproxyd; do
        quietly "$1/bin/$tool" --version
        quietly "$1/bin/$tool" --help
        compgen -G "$1/share/man/man?/$tool.?*" >/dev/null
    done
    test -s "$1/lib/systemd/system/rdmaproxyd.service"
    test -s "$1/lib/sysusers.d/rdmaproxyd.conf"
    quietly "$1/bin/rdmaproxy" config "$1/share/doc/rdmaproxy/examples/rdmaproxyd.conf"
    for device in shm proxy:shm; do
        quietly env RP_BUILD="$1" tests/support/with-device "$device" \
            "$1/bin/rdmaproxy" perf write-bw -s 65537 -n 50 --verify
    done
}

# The working tree as a repository of its own, uncommitted changes included.
source=$scratch/source
mkdir "$source"
cp -r CMakeLists.txt LICENSE ./*.md bench cmake compat dist docs examples include man src tools "$source"
git -C "$source" init -q -b main
git -C "$source" add -A
git -C "$source" -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit -qm all
cp -r tests/checks/consumer "$scratch"

quietly cmake --build "$build" --target reference
quietly cmake --install "$build" --prefix "$scratch/first"
mv "$scratch/first" "$scratch/moved"
grep -rq rp_post_send "$scratch/moved/share/doc/rdmaproxy/reference"
use_installed install "$scratch/moved"
quietly cmake -S "$scratch/moved/share/doc/rdmaproxy/examples" -B "$scratch/examples" -G Ninja \
    -DCMAKE_PREFIX_PATH="$scratch/moved"
quietly cmake --build "$scratch/examples" --parallel "$(nproc)"
test -x "$scratch/examples/kvstore"
echo "the installed examples build"

quietly cpack --config "$build/CPackConfig.cmake" -B "$scratch/packages"
dpkg-deb -f "$scratch"/packages/*.deb Recommends | grep -q libibverbs1
dpkg-deb -x "$scratch"/packages/*.deb "$scratch/deb"
use_installed deb "$scratch/deb/usr"
mkdir "$scratch/tarball"
tar -xf "$scratch"/packages/*.tar.gz -C "$scratch/tarball" --strip-components 1
use_installed tarball "$scratch/tarball"

for way in add_subdirectory FetchContent; do
    consume "$way" -DWAY="$way" -DSOURCE="$source"
    echo "$way works in C and C++"
done

# With pkg-config finding nothing and the headers poisoned, rdma-core and CMocka are as good as gone.
mkdir -p "$scratch"/absent/{infiniband,rdma}
echo '#error absent' | tee "$scratch"/absent/{infiniband/verbs.h,rdma/rdma_cma.h,cmocka.h} >/dev/null
quietly env PKG_CONFIG_LIBDIR="$scratch/absent" cmake -S "$source" -B "$scratch/bare" -G Ninja \
    -DRDMAPROXY_WITH_IB=OFF -DRDMAPROXY_SHARED=ON -DRDMAPROXY_WERROR=ON -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_C_FLAGS="-I$scratch/absent"
quietly cmake --build "$scratch/bare" --parallel "$(nproc)"
quietly cmake --install "$scratch/bare" --prefix "$scratch/shared"
use_installed shared-without-verbs "$scratch/shared"
[[ $(readelf -d "$scratch/consumer-shared-without-verbs/in_c") == *librdmaproxy.so.0* ]]
[[ $(readelf -d "$scratch"/shared/{bin/*,lib*/librdmaproxy.so}) != *libibverbs* ]]
