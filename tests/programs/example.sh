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

runs_without_a_gpu() {
    expect_exit 0 env CUDA_VISIBLE_DEVICES= "$program"
    expect_count 2 'on the CPU: all data arrived$'
}

"$test_name"
