#!/usr/bin/env bash
# Checks that what users made with the release still works. LIB holds today's libccomm.so.
#   release.sh sources LIB      builds the release's examples against today's headers, and runs them
#   release.sh binaries LIB     builds its programs from its own headers, and runs them on LIB
#   release.sh results BENCH    has today's ccomm-bench read what each release's has written
#   release.sh notices LIB BENCH   shows that those three can fail
# `binaries` also comes in two steps. Only the first needs git's history, and only the second a GPU:
#   release.sh build LIB FOLDER cpu|gpu
#   release.sh run LIB FOLDER cpu|gpu
# CC names the C compiler, CUDACXX nvcc, and CUDAARCHS its target.
set -euo pipefail

# Version 0.1.0. Its programs guard the oldest layout, so a later release does not replace it.
release=e4ca2a0

action=$1
[[ ${2-} ]] && first=$(realpath -e "$2")
[[ ${3-} ]] && second=$(realpath -m "$3")
device=${4:-cpu}
# shellcheck source=tests/support/script.sh
source "$(dirname "$0")/../support/script.sh"
compiler=${CC:-cc} nvcc=${CUDACXX:-nvcc}

# The examples cover memory channels, ports and meshes, and these tests add packets and pipes. The
# release's other tests hold it to the wording of its messages, which is no promise.
channel_tests=(odd_sizes_arrive signals_are_counted values_keep_all poll_and_try_wait
    channels_of_a_set batch_is_correct crowded_ring_keeps_each_request flush_frees get_has_landed
    one_signal_covers_all_blocks host_sees_what_was_posted odd_rounds_arrive special_payloads
    one_way_stream packets_from_before_the_wrap)
pipe_tests=(random_messages registers_and_memory sender_runs_many_laps slices_share
    bulk_copies_of_any_size)

extract() {
    needs git
    git -C "$root" cat-file -e "$release^{commit}" 2>/dev/null ||
        skip "this tree has no history back to the release, $release: use a full clone"
    mkdir old
    git -C "$root" archive "$release" include examples tests abi | tar -x -C old
}

# build_example SOURCE INCLUDE_FOLDER FOLDER
build_example() {
    local name=${1##*/} compile=("$compiler" -Werror=implicit-function-declaration -pthread)
    # The others have no kernel, so one build serves both devices.
    if [[ $device == gpu ]] && grep -q CCOMM_INLINE "$1"; then
        compile=("$nvcc" -x cu "-arch=sm_${CUDAARCHS:-90}")
    fi
    "${compile[@]}" -O1 -I"$2" "$1" -o "$3/${name%.c}" -L"$first" -lccomm -lm
}

# build_examples INCLUDE_FOLDER FOLDER
build_examples() {
    local source
    mkdir -p "$2"
    for source in old/examples/*.c; do
        build_example "$source" "$@" || fail "the release's ${source#old/} does not build"
    done
}

# compile_tests FOLDER leaves an object beside each source of one folder of the release's tests.
compile_tests() {
    local source compile cuda=0 headers=()
    if [[ $device == gpu ]]; then
        cuda=1 headers=(-I"$(dirname "$(realpath "$(command -v "$nvcc")")")/../include")
    fi
    for source in old/tests/"$1"/*.c*; do
        # Calls that are not forced inline use the same layouts, and compile much faster.
        compile=("$compiler" -x c -std=c11 -D_GNU_SOURCE -Dalways_inline=unused "${headers[@]}")
        case $device:${source##*/} in
        *:test_gpu_copy_code.c | cpu:test_cuda.c | cpu:gpu_runner.c) continue ;;
        gpu:*.cu) compile=("$nvcc" -std=c++17 "-arch=sm_${CUDAARCHS:-90}") ;;
        esac
        "${compile[@]}" -O1 -DTESTS_HAVE_CUDA=$cuda -Iold/include -Iold/tests -c "$source" \
            -o "$source.o"
    done
}

# build FOLDER
build() {
    local suite linker=$compiler
    [[ $device == cpu ]] || linker=$nvcc
    extract
    build_examples old/include "$1/examples"
    compile_tests support
    for suite in channels pipe; do
        compile_tests $suite
        "$linker" old/tests/{support,$suite}/*.o -o "$1/test_$suite" -L"$first" -lccomm -lcmocka \
            -lpthread
    done
    # A program that was linked with the release's library asks for the release's symbol versions.
    local version
    for version in $(readelf -V "$1"/{examples/,test_}* | grep -o 'CCOMM_[0-9.]*' | sort -u); do
        grep -q "^$version " old/abi/*.map || fail "a released function is now in $version"
    done
}

# run_example PROGRAM. Each checks its own data.
run_example() {
    echo "== ${1##*/}"
    LD_LIBRARY_PATH=$first "$1" | tee said || fail "the release's ${1##*/} fails"
    if [[ $device == gpu ]] && grep -q 'on the CPU' said; then fail "it found no GPU"; fi
}

# run_examples FOLDER
run_examples() {
    local program
    for program in "$1"/*; do run_example "$program"; done
    CCOMM_RANKS_PER_NODE=1 run_example "$1/port_stream"
}

# run_tests PROGRAM NAME...
run_tests() {
    local mode=(--device "$device" --scale 10 --patience 60)
    LD_LIBRARY_PATH=$first "$1" "${mode[@]}" "${@:2}" || fail "the release's ${1##*/} fails"
}

# run FOLDER
run() {
    run_examples "$1/examples"
    run_tests "$1/test_channels" "${channel_tests[@]}"
    run_tests "$1/test_pipe" "${pipe_tests[@]}"
    # Another link, and memory that another process maps.
    CCOMM_LINK=tcp run_tests "$1/test_channels" special_payloads_arrive_bit_for_bit/port
    CCOMM_LINK=tcp run_tests "$1/test_pipe" registers_and_memory_serve_each_other/port
    run_tests "$1/test_channels" --procs special_payloads values_keep_all
}

# read_results BENCH FILE ROWS. A comparison of a file with itself counts the rows that were read.
read_results() {
    "$1" --compare "$2" --with "$2" | tee said || fail "ccomm-bench does not read $2"
    grep -q " $3 within noise; 0 only before" said || fail "it did not read all $3 rows of $2"

    # Today's rows must pair with the stored ones. Status 3 says only that some were slower.
    grep -E '"benchmark": "(signal|put|packet|port-put|all-reduce)"' "$2" >some.json
    "$1" --device cpu --sizes 1K --compare some.json >said || (($? == 3)) ||
        fail "a run cannot be compared with $2: $(<said)"
    grep ' 0 only before' said || fail "a run no longer has all those rows of $2: $(<said)"
}

# fails MENTION COMMAND...
fails() {
    if ("${@:2}") >verdict 2>&1; then fail "the check missed this, and said: $(<verdict)"; fi
    grep -q "$1" verdict || fail "it failed for another reason than \"$1\": $(<verdict)"
}

# edit_headers FOLDER HEADER SED_SCRIPT copies them to `edited`.
edit_headers() {
    rm -rf edited
    cp -r "$1" edited
    sed -i "$3" "edited/ccomm/$2"
    if diff -rq "$1" edited >/dev/null; then fail "$3 changes nothing"; fi
}

# notices_layout EXAMPLE HEADER SED_SCRIPT. To change the program's side of a layout comes to the
# same as to change the library's, and saves building another library.
notices_layout() {
    edit_headers old/include "$2" "$3"
    build_example "old/examples/$1.c" edited .
    CCOMM_TIMEOUT=200ms fails "$1 fails" run_example "./$1"
}

notices() {
    extract
    ulimit -c 0
    edit_headers "$root/include" comm.h 's/ccomm_comm_barrier(/ccomm_comm_sync(/'
    fails 'does not build' build_examples edited examples

    notices_layout memory_ping_pong types.h \
        's/uint32_t ring_depth;//; s/uint32_t kind;/uint32_t ring_depth; &/'
    notices_layout port_stream device/impl/layout.h \
        's/? 0 : CCOMM_IMPL_LAP_BIT/? CCOMM_IMPL_LAP_BIT : 0/'
    notices_layout all_reduce types.h 's/uint32_t rank;//; s/uint32_t size;/& uint32_t rank;/'

    local stored=$root/tests/release/results/0.1.0.json rows
    rows=$(wc -l <"$stored")
    sed 's/"median_us"/"renamed"/' "$stored" >renamed.json
    fails 'does not read' read_results "$second" renamed.json "$rows"
    sed 2d "$stored" >shorter.json
    fails 'did not read all' read_results "$second" shorter.json "$rows"
    sed '/"put"/s/"link": "memory"/"link": "renamed"/' "$stored" >unpaired.json
    fails 'no longer has\|cannot be compared' read_results "$second" unpaired.json "$rows"
}

[[ $device == gpu ]] || export CUDA_VISIBLE_DEVICES=
case $action in
sources)
    extract
    build_examples "$root/include" examples
    run_examples examples
    ;;
binaries)
    build "$work"
    run "$work"
    ;;
build | run) "$action" "$second" ;;
results)
    # Each was written by that release's ccomm-bench, with --sizes 1K. Add one, but never edit one.
    for stored in "$root"/tests/release/results/*.json; do
        read_results "$first" "$stored" "$(wc -l <"$stored")"
    done
    ;;
notices) notices ;;
*) fail "there is no action named \"$action\": see the top of $0" ;;
esac
