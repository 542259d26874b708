#!/bin/bash
# `ccomm-bench tune`, and what the library does with the file that it writes.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/checks.sh"

file=$work/tuning
export CCOMM_COLL_BLOCKS=1
job="job: device $device, ranks 2, nodes 1, blocks 1"

tune() {
    "$program" --device "$device" tune --output "$file" "$@"
}

tunes_and_is_followed() {
    expect_exit 0 tune --sizes 256,64,250 --json
    expect_every_line '"bytes": (64|256),.*"wrong": 0,'
    local name chosen
    for name in packets dense-packets 'dense-packets, two hops' direct two-phase '[^"]*, zero-copy'; do
        expect_count 2 "\"variant\": \"all-reduce: $name\""
    done
    chosen=$(sed -En 's/.*"all-reduce: ([a-z-]+)(, two hops)?".*"bytes": 256,.*chosen.*/\1/p' "$out")
    expect_text "$file" "^$job"
    for name in all-reduce reduce-scatter reduce all-gather all-to-all broadcast gather scatter; do
        expect_text "$file" "^$name from 64: "
    done
    CCOMM_COLL_TUNING=" $file " expect_exit 0 "$program" --device "$device" all-reduce --sizes 256 --json
    expect_count 1 "\"variant\": \"$chosen\""
    [[ ! -s $err ]] || fail "the library warned of a file that has its job"

    CCOMM_COLL_TUNING=$file expect_exit 0 "$program" --device "$device" reduce --sizes 1,2 --ranks 3
    [[ $(grep -c "warning: $file has no \"job: device $device, ranks 3" "$err") == 1 ]] ||
        fail "the library did not warn once that the file lacks its job"
}

keeps_what_it_did_not_measure() {
    printf '%s\r\n' '# Mine' 'format: 1' "$job" 'reduce from 16: two-phase # Short' '# Middle' \
        'reduce from 80: two-phase, zero-copy' 'reduce from 1M: direct' 'gather from 64: direct' \
        "${job/2/5}" >"$work/real"
    printf 'reduce from 64: direct' >>"$work/real"
    chmod 640 "$work/real"
    cp "$work/real" "$work/before"
    ln -s real "$file"
    expect_exit 0 tune reduce --sizes 64
    [[ -L $file && $(stat -c %a "$work/real") == 640 ]] || fail "it lost the link or the mode"
    diff <(grep -v 'from 80' "$work/before" | tr -d '\r') \
        <(tr -d '\r' <"$file" | grep -Ev '^reduce from (64|96):  ') || fail "it changed other lines"
    grep -qv $'\r$' "$file" && fail "it mixed two kinds of line ends"
    expect_text "$file" '^reduce from 64:  '
    grep 'from \(64\|96\):  ' "$file" | tail -1 | grep -q ' two-phase, zero-copy' ||
        fail "sizes above the measured one lost their rule"

    cp "$file" "$work/before"
    tune gather --sizes 64 --ranks 3 >/dev/null 2>&1 &
    expect_exit 0 tune gather --sizes 64 --nodes 2
    wait $! || fail "the job beside it failed"
    cmp -n "$(wc -c <"$work/before")" "$work/before" "$file" || fail "new jobs changed old lines"
    expect_text "$file" 'ranks 3, nodes 1'
    expect_text "$file" 'ranks 2, nodes 2'
}

expect_refusal() {
    expect_exit 2 "${@:2}"
    expect_text "$err" "$1"
}

refuses_to_tune_in_vain() {
    expect_refusal 'tune needs --output' "$program" tune
    expect_refusal '--output would have no effect' "$program" put --output "$file"
    expect_refusal 'put.*all-reduce' tune put
    expect_refusal 'one type' tune --types fp32,bf16
    CCOMM_COLL_ALGORITHM=direct expect_refusal CCOMM_COLL_ALGORITHM tune
    file=$work/absent/tuning expect_refusal 'cannot write.*No such file' tune
    file=$work expect_refusal 'not a regular file' tune
    printf 'f\0o\0' >"$file"
    expect_refusal UTF-16 tune
    echo 'My notes' >"$file"
    expect_refusal 'left as it is.*line 1' tune
    [[ $(<"$file") == 'My notes' && $(ls "$work") == $'err\nout\ntuning' ]] || fail "it left a trace"
}

# This runs the program that has faulty_collectives.c.
writes_nothing_after_wrong_results() {
    FAULT='short calls' expect_exit 1 tune gather --sizes 64
    [[ ! -e $file ]] || fail "it wrote the file"
}

# So does this.
picks_the_fastest_despite_noise() {
    FAULT='invented times' expect_exit 0 tune reduce --sizes 64,128,256
    diff <(grep from "$file" | tr -s ' ') <(printf 'reduce from %s\n' '64: auto' '96: two-phase' \
        '192: two-phase, zero-copy' '384: auto') || fail "it chose other rules"
    grep -q 'zero-copy off' "$err" && fail "it claims to have turned zero-copy off"
    FAULT='invented times' expect_exit 0 tune all-reduce --sizes 512K
    expect_text "$err" 'turn zero-copy off for all-reduce, first at 512K'
}

"$test_name"
