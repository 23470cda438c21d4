#!/usr/bin/env bash
# Usage: releases.sh [--build-only]
#
# Builds the programs of each release from the git history, in build-released/. Then it runs them
# against today's daemon in build/, and gives today's programs that release's settings.
set -euo pipefail
cd "$(dirname "$0")/../.."
releases=(14eb7ce)
# An old test allows the daemon 3 ms to pass a completion on, which a busy host can exceed.
export RP_BUILD=$PWD/build RP_TEST_TIME_SCALE=${RP_TEST_TIME_SCALE:-5}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# build_release COMMIT FOLDER
build_release() {
    if [[ ! -d $2 ]]; then
        git archive --prefix="$1/" "$1" | tar -xC "$scratch"
        mkdir -p "${2%/*}"
        mv "$scratch/$1" "$2"
    fi
    cmake -S "$2" -B "$2/build" -G Ninja -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1 \
        --log-level=WARNING >/dev/null
    cmake --build "$2/build" --parallel "$(nproc)" --target conformance messaging rdmaproxy_tool \
        >/dev/null
}

# through_daemon DEVICE COMMAND...: shows the whole output only if it fails.
through_daemon() {
    tests/support/with-device "$@" &>"$scratch/log" || { cat "$scratch/log" && false; }
    echo "${2##*/} on $1: $(tail -n 1 "$scratch/log")"
}

# reads_settings FOLDER: both releases must read the same values from the release's sample file,
# with each of its lines in force, and from its other valid files.
reads_settings() {
    local file
    sed -E 's/^#([a-z_]+ )/\1/' "$1/dist/rdmaproxyd.conf" >"$scratch/sample.conf"
    for file in "$1/dist/rdmaproxyd.conf" "$scratch/sample.conf" "$1"/tests/fuzz/corpus/settings/*; do
        "$1/build/bin/rdmaproxy" config "$file" | tr -s ' ' | sort >"$scratch/then"
        build/bin/rdmaproxy config "$file" | tr -s ' ' | sort >"$scratch/now"
        [[ -s $scratch/then ]]
        if comm -23 "$scratch/then" "$scratch/now" | grep .; then
            echo "These settings of $file are no longer read as they were."
            return 1
        fi
    done
    RDMAPROXY_CONFIG=$scratch/sample.conf through_daemon proxy:shm \
        "$1/build/bin/rdmaproxy" perf write-bw -s 65537 -n 50 --verify
}

# transfers_over_scif CONFORMANCE: the client of 14eb7ce asks the SCIF driver to pin a mapping when a
# long request mixes allocated and heap SGEs. The driver and the stand-in refuse that, whichever
# daemon serves the client, so those three cases cannot pass.
transfers_over_scif() {
    local cases mixed='^transfer\.entries/(send|write|read)/allocated$'
    mapfile -t cases < <(tests/support/with-device proxy-scif:shm "$1" --list 'transfer.*' \
        'connection.*' | grep -vE "$mixed")
    ((${#cases[@]} > 0))
    echo "skip: transfer.entries/*/allocated over SCIF: the released client pins a mapping"
    through_daemon proxy-scif:shm "$1" "${cases[@]}"
}

for release in "${releases[@]}"; do
    folder=build-released/$release
    build_release "$release" "$folder"
    [[ ${1:-} != --build-only ]] || continue
    reads_settings "$folder"
    through_daemon proxy:shm "$folder/build/tests/bin/conformance"
    transfers_over_scif "$folder/build/tests/bin/conformance"
    through_daemon proxy:shm "$folder/build/tests/bin/messaging"
    echo "Programs and settings of $release work with today's daemon."
done
