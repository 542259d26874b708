#!/bin/bash
# An example checks its own data. What follows DEVICE goes to the test.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../programs/checks.sh"

tree=$(realpath "$(dirname "$0")/../..")
if [[ $device == cpu ]]; then export CUDA_VISIBLE_DEVICES=; fi

# An example falls back to the CPU, which must not pass for a run on the GPU.
expect_the_device() {
    if [[ $device == gpu ]] && ! grep -q GPU "$out"; then skip "there is no GPU"; fi
    expect_count "$1" "on the ${device^^}"
}

expect_delivery() {
    expect_count "$1" '^rank [0-9], on the [CG]PU: all data arrived$'
    expect_the_device "$1"
}

delivers_its_data() {
    expect_exit 0 "$program"
    expect_delivery "$1"
}

delivers_across_nodes() {
    CCOMM_RANKS_PER_NODE=$(($1 / 2)) CCOMM_LOG=info delivers_its_data "$1"
    expect_text "$err" tcp
}

delivers_under_mpirun() {
    expect_mpirun_to_succeed "$1" "$program"
    expect_delivery "$1"
}

refuses_another_size() {
    expect_exit 1 env RANK=0 WORLD_SIZE=3 "$program"
    expect_text "$err" 'takes 4 ranks, and torchrun started 3'
}

carries_on_without_rank_0() {
    expect_exit 0 "$program"
    expect_count 3 '^rank [123] stopped after [678] steps: '
    expect_count 3 '^rank [123], on the [CG]PU: the weights are right, with 3 ranks left$'
    expect_the_device 3
}

connects_alone() {
    expect_exit 0 "$program"
    expect_count 1 '^rank 0 maps the memory of rank 0, and reads 100$'
}

connects_under_mpirun() {
    expect_mpirun_to_succeed 3 "$program"
    expect_count 3 '^rank [012] maps the memory of rank ([012]), and reads 10\1$'
    expect_the_device 3
}

connects_across_nodes() {
    CCOMM_RANKS_PER_NODE=1 expect_mpirun_to_succeed 2 "$program"
    expect_count 2 '^rank [01] needs a port to reach rank [01]$'
}

# build_copy SED_SCRIPT LIBRARY_FOLDER COMPILER [FLAG...] does as the README says, with an edit.
build_copy() {
    local name=${program##*/}
    cp "$tree"/examples/*.h "$work"
    sed "$1" "$tree/examples/${name//-/_}.c" >"$work/mine.c"
    program=$work/mine
    expect_exit 0 "${@:3}" "$work/mine.c" -o "$program" -I"$tree/include" -L"$2" -lccomm -pthread \
        -Xlinker -rpath="$2"
}

builds_outside_the_tree() {
    build_copy "" "$@" -Wall -Werror
    delivers_its_data 2
}

times_out_without_its_signal() {
    build_copy '/ccomm_signal(/,+1d' "$@"
    CCOMM_TIMEOUT=100ms expect_exit 1 "$program"
    expect_text "$err" '^rank [01] waited 100 ms for signal 1 from rank [01] on memory channel 0, saw 0'
}

expect_a_race() {
    build_copy "$@" -g -fsanitize=thread
    TSAN_OPTIONS+=" halt_on_error=1" expect_exit 66 "$program"
    expect_text "$err" 'ThreadSanitizer: data race'
}

races_with_a_relaxed_signal() {
    expect_a_race 's/ccomm_signal(/ccomm_signal_relaxed(/' "$@"
}

races_without_its_flush() {
    expect_a_race '/ccomm_flush(/,+1d' "$@"
}

races_without_its_barrier() {
    expect_a_race '/ccomm_peers_sync(.*!=/,+1d' "$@"
}

"$test_name" "${@:4}"
