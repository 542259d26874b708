#!/bin/bash
# ccomm-bench chaos and recovery as their users see them.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/checks.sh"

# Processes are known by this path, which no other test's have.
ln -s "$program" "$work/bench"

expect_no_process() {
    local line
    for line in /proc/[0-9]*/cmdline; do
        if [[ $(tr '\0' ' ' 2>/dev/null <"$line") == "$work/bench "* ]]; then return 1; fi
    done
}

# chaos STATUS ARGUMENT...
chaos() {
    expect_exit "$1" "$work/bench" chaos --device "$device" "${@:2}"
    expect_no_process || fail "a process is left"
    expect_count 1 '^\{.*\}$'
    expect_count 1 ''
}

expect_survival() {
    chaos 0 --rounds 30 --ranks 4 "$@"
    expect_text "$out" '"rounds": 30, "hangs": 0, "wrong": 0, "leaks": 0, "failures": 0'
    local key
    for key in kills aborts freezes shrinks checked_bytes; do expect_text "$out" "\"$key\": [1-9]"; done
}

survives_chaos() {
    expect_survival --seed 1
}

survives_chaos_over_tcp() {
    expect_survival --seed 2 --link tcp
}

survives_chaos_across_nodes() {
    CCOMM_RANKS_PER_NODE=2 expect_survival --seed 3
}

times_recovery() {
    expect_exit 0 "$work/bench" recovery --device "$device" --ranks 3 --json
    expect_no_process || fail "a process is left"
    expect_count 4 '"benchmark": "recovery".*"median_us": [0.]*[1-9].*"wrong": 0,'
}

refuses_bad_chaos() {
    expect_exit 2 "$program" chaos put
    expect_text "$err" 'alone'
    expect_exit 2 "$program" chaos --ranks 13
    expect_text "$err" '2 to 12'
    expect_exit 2 "$program" chaos --rounds 0
    expect_exit 2 env RANK=0 WORLD_SIZE=2 "$program" chaos
    expect_text "$err" 'without torchrun'
}

sums_up_when_interrupted() {
    expect_exit 1 timeout --foreground --preserve-status 3 "$program" chaos --device cpu --ranks 2 \
        --rounds 1000000
    expect_text "$out" '"hangs": 0, "wrong": 0, "leaks": 0, "failures": 0'
}

takes_its_ranks_with_it() {
    "$work/bench" chaos --device cpu --ranks 3 --rounds 1000000 >"$out" 2>"$err" &
    sleep 1
    expect_no_process && fail "it is not running"
    kill -KILL $!
    local since=$SECONDS
    until expect_no_process; do ((SECONDS - since < 30)) || fail "a process is left"; done
}

# The rest run the program that has faulty_transfers.h and faulty_lifetimes.h.

chaos_notices_wrong_data() {
    FAULT=short chaos 1 --rounds 1 --ranks 2
    expect_text "$out" '"hangs": 0, "wrong": [1-9]'
}

chaos_notices_each_leak() {
    local fault
    for fault in heap descriptor thread mapping; do
        FAULT=$fault chaos 1 --rounds 6 --ranks 2 --patience 5s
        expect_text "$out" '"hangs": 0, "wrong": 0, "leaks": [1-9]'
        expect_text "$err" "a leak .*: $fault"
    done
}

chaos_notices_a_hang() {
    FAULT=deaf chaos 1 --rounds 100 --ranks 2 --patience 3s
    expect_text "$out" '"hangs": [1-9]'
    expect_text "$err" 'with an abort'
}

chaos_notices_a_crash_and_a_stray_error() {
    FAULT=crash chaos 1 --rounds 1 --ranks 2
    expect_text "$err" 'ended with status 3'
    FAULT=error chaos 1 --rounds 1 --ranks 2
    expect_text "$err" 'failed without cause'
}

"$test_name"
