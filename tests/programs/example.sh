#!/bin/bash
# An example checks its own data.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/checks.sh"

expect_ranks_to_succeed() {
    expect_exit 0 "$program"
    expect_count "$1" '^rank [0-9], on the [CG]PU: all data arrived$'
    if [[ $device == gpu ]] && ! grep -q GPU "$out"; then skip "there is no GPU"; fi
}

delivers_its_data() {
    expect_ranks_to_succeed 2
}

serves_four_ranks() {
    expect_ranks_to_succeed 4
}

carries_on_without_rank_0() {
    expect_exit 0 "$program"
    expect_count 3 '^rank [123] stopped after [678] steps: '
    expect_count 3 '^rank [123], on the [CG]PU: the weights are right, with 3 ranks left$'
    if [[ $device == gpu ]] && ! grep -q GPU "$out"; then skip "there is no GPU"; fi
}

runs_without_a_gpu() {
    expect_exit 0 env CUDA_VISIBLE_DEVICES= "$program"
    expect_count 2 'on the CPU: all data arrived$'
}

"$test_name"
