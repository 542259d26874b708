#!/usr/bin/env bash
# Tests of the comparison's driver for collectives, on CPU ranks. The fourth argument is faulty_nccl.
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"
library=$4
collectives=(all-reduce all-gather reduce-scatter broadcast all-to-all grouped-sends)

drive() {
    expect_exit "$1" "$program" --library "$library" "${@:2}"
}

measures_every_collective() {
    drive 0 --largest 4 --eager 1 --bf16 "${collectives[@]}"
    # Each has three kinds of buffer, and two sizes in graphs and one eagerly. Two also have bf16.
    expect_count 66 '^\{.*"ranks": 2, .*"us": [0-9.e+]*[1-9][0-9.e+]*, '
    expect_count 12 '^\{"benchmark": "(all-reduce|reduce-scatter)", .*"bf16", .*"graph"'
    expect_count 18 '^\{.*"fp32", "bytes": 1024, .*"eager"'
    expect_count 22 '^\{.*"windows"'
    expect_count 6 '^end of '
}

checks_eight_ranks() {
    drive 0 --ranks 8 --plain --bf16 reduce-scatter
    expect_count 2 '^\{.*"ranks": 8, .*"plain", .*up to 16 blocks'
    expect_count 2 '^\{'
}

tries_each_setting() {
    FAULT=SYMK_AGxLL_R drive 1 --tune all-reduce
    expect_count 2 '^FAILED: .*windows, graph, SYMK_AGxLL_R, (up to|at least) 32 blocks: invalid arg'
    expect_count 2 '^tried .*windows, graph, SYMK_RSxLD_AGxST, '
    expect_count 4 '^tried .*(plain|registered), graph, \^SYMK, '
    expect_count 6 '^tried .*its own choice, '
    expect_count 3 '^\{'
    # Whatever the times are, the winner has the least of them. Rounding may tie it with others.
    local least winner
    least=$(sed -n 's/^tried .*windows.*: \(.*\) us$/\1/p' "$out" | sort -g | sed -n 1p)
    winner=$(sed -n 's/^{.*"windows".*"setting": "\(.*\)"}$/\1/p' "$out")
    grep -Fq "windows, graph, $winner: $least us" "$out" || fail "$winner did not take $least us"
}

notices_each_fault() {
    local fault
    for fault in last-byte overrun input idle-at-first idle-when-timed late; do
        FAULT=$fault drive 1 --plain all-reduce broadcast
        expect_count 1 '^FAILED: all-reduce, fp32, 1024 bytes, plain, .*: the result is wrong$'
        expect_count 0 '^\{"benchmark": "all-reduce"'
        expect_count 1 '^\{"benchmark": "broadcast"'
    done
    FAULT=death drive 1 all-reduce
    expect_count 0 '^\{'
}

# ccomm stands in for NCCL too. The last --largest counts, and MPS is faked.
serves_compare() {
    command -v python3 >/dev/null || skip "python3 is not installed"
    mkdir "$work/bin"
    ln -s "$(dirname "$library")" "$work/lib"
    printf '#!/bin/sh\n' >"$work/bin/nvidia-cuda-mps-control"
    printf '#!/bin/sh\nexec "%s" "$@" --largest 1\n' "$program" >"$work/bin/peer-collectives"
    chmod +x "$work"/bin/*
    PATH=$work/bin:$PATH expect_exit 0 python3 -B "$(dirname "$0")/../../tools/bench/peers/compare" \
        --build "$work" --nccl "$library" 'grouped-sends.2.*' 'reduce-scatter.2.*'
    expect_count 1 '^\| all-reduce, all-gather and reduce-scatter, [^|]*\| 1 \| '
    expect_count 2 '^\| (sums in bf16|grouped sends) \| 1 \| '
    expect_count 2 '^\| plain buffers[^|]*\| 3 \| '
    expect_count 3 '^\| (eager|ordered)[^|]*\| 2 \| '
}

refuses_bad_options() {
    drive 1 --ranks 3 all-reduce
    expect_text "$err" '^--ranks: give 2, 4 or 8'
    drive 1 --largest 4M all-reduce
    expect_text "$err" '^--largest: .*no unit'
    drive 1 gather
    expect_text "$err" '^gather: .*all-reduce'
    drive 1 --library "$work/none" all-reduce
    expect_text "$err" "library: $work/none: "
}

"$test_name"
