#!/bin/bash
# ccomm-bench soak as its users see it.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/checks.sh"

# Less to map and clear in each cycle.
if [[ $device == cpu ]]; then export CCOMM_COLL_SCRATCH=4M; fi

# soak STATUS ARGUMENT... runs the fewest cycles, unless it is given a duration.
soak() {
    expect_exit "$1" "$program" soak --device "$device" --json --duration 0 --sizes 4099 "${@:2}"
}

expect_all_kinds() {
    expect_count 13 '"wrong": 0, "unit": "steps", "value": [1-9]'
    expect_text "$out" '"variant": "resident_bytes".*allowed'
    expect_text "$err" ' s: KiB resident [1-9].* [1-9][0-9]* descriptors, [1-9][0-9]* threads'
}

soaks_for_three_seconds() {
    soak 0 --duration 3s --sizes 256K
    expect_all_kinds
    expect_text "$out" '"variant": "gpu_bytes"'
}

soaks_as_processes() {
    soak 0 --procs
    expect_all_kinds
}

soak_repeats_a_seed() {
    soak 0 --seed 5
    expect_all_kinds
    grep -o '"steps", "value": [0-9]*' "$out" >"$work/steps"
    # Only this run has its ranks in separate processes.
    TSAN_OPTIONS+=" suppressions=$(dirname "$0")/../support/tsan_processes.supp" \
        soak 0 --seed 5 --procs
    grep -o '"steps", "value": [0-9]*' "$out" | cmp - "$work/steps" || fail "the steps differ"
}

refuses_a_bad_soak() {
    soak 2 --duration soon
    expect_text "$err" '--duration.*soon'
    soak 2 --sizes 0
    expect_text "$err" 'from 1 to'
}

# The rest run the program that has faulty_transfers.h and faulty_lifetimes.h.

soak_notices_wrong_data() {
    FAULT=short soak 1 --duration never
    expect_text "$out" '"variant": "memory put".*"wrong": [1-9]'
    expect_text "$err" 'wrong data in cycle 0 of seed 1: memory put'
}

soak_notices_leaks() {
    local gauge
    FAULT=leaks soak 1
    for gauge in heap_bytes descriptors threads mappings shared_bytes; do
        expect_text "$err" "a leak: $gauge"
    done
    expect_text "$err" 'a leak: resident_bytes|resident_bytes grew.*sanitizer'
}

"$test_name"
