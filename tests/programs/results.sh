#!/bin/bash
# What ccomm-bench stores and reads back: its results, their comparison and plot, and its traces.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/checks.sh"

# Written by a GPU run in format 1. Later versions must go on reading it, so never refresh it.
sample=$(dirname "$0")/results-format-1.json
changed=$work/changed.json

# change SELECTION UPDATE edits some rows of the sample.
change() {
    need_jq
    jq -c "def slow(by): (.median_us, .p25_us, .p75_us) *= by; if $1 then $2 else . end" \
        "$sample" >"$changed"
}

compare() {
    expect_exit "$1" "$program" --compare "$sample" --with "$changed"
}

put='.benchmark == "put" and .bytes == 1024'

finds_what_changed_beyond_noise() {
    change 'has("format")' '.added_later = "a \" b" | .and = true'
    compare 0
    expect_text "$out" "^0 worse, .* 0 better, $(wc -l <"$sample") within noise; 0 only .* 0 only"
    change .p25_us 'slow(1.04)'
    compare 0
    expect_count 0 '%'
    change "$put" 'slow(1.25)'
    compare 3
    expect_count 1 '%'
    expect_text "$out" '^put .* 1K .* \+25%  worse$'
    change "$put" 'slow(0.5)'
    compare 0
    expect_text "$out" '^put .* -50%  better$'
    change "$put" 'slow(1.25) | .p25_us /= 1.25'
    compare 0
    change "$put" 'slow(1.25) | .floor_us *= 1.25'
    compare 0
    expect_text "$out" '\+25%  worse, as is its floor$'
    change "$put" '.wrong = 1'
    compare 1
    expect_text "$out" 'wrong data$'
    expect_exit 0 "$program" --compare "$changed" --with "$sample"
    expect_text "$err" 'put of 1K bytes had wrong data before'
    change '.variant == "two-phase"' '.median_us *= 2 | .variant = "another algorithm"'
    compare 3
    expect_count 2 '^all-reduce .*\+100%  worse$'
    change '.variant == "two-phase"' '.variant += ", bf16"'
    compare 3
    expect_count 2 '^all-reduce .* gone$'
    change "$put" '.median_us = null | .p25_us = null | .p75_us = null | .unit = "registers" | .value = 55'
    sed 's/"value":55/"value":56/' "$changed" >"$work/more.json"
    expect_exit 3 "$program" --compare "$changed" --with "$work/more.json"
    expect_text "$out" ' 55 +56 .*worse, in registers$'
}

fails_when_rows_have_gone() {
    change "$put" empty
    compare 3
    expect_text "$out" '^put .* 1K .* gone$'
    expect_exit 0 "$program" --compare "$changed" --with "$sample"
    expect_text "$out" '0 only before, 1 only after'
    local update
    for update in '.bytes = 1025' '.variant = "another"'; do
        change "$put" "$update"
        compare 3
        expect_text "$out" '1 only before, 1 only after'
    done
    change "$put" '.benchmark = "soak" | .unit = "more, of 1 allowed"'
    sed 's/of 1 allowed/of 2 allowed/' "$changed" >"$work/more.json"
    expect_exit 0 "$program" --compare "$changed" --with "$work/more.json"
    change true '.ranks += 1'
    compare 2
    expect_text "$err" 'no row is in both'
}

reads_results_that_windows_saved() {
    {
        printf '\xef\xbb\xbf'
        sed 's/$/\r/' "$sample"
    } >"$changed"
    compare 0
    expect_text "$out" " $(wc -l <"$sample") within noise"
    printf '\0\0%s\n' "$(head -1 "$sample")" >>"$changed"
    compare 2
    expect_text "$err" 'has zero bytes'
}

learns_noise_from_repeated_runs() {
    change "$put" 'slow(1.5)'
    cat "$sample" "$changed" >"$work/both.json"
    change "$put" 'slow(1.25)'
    expect_exit 0 "$program" --compare "$work/both.json" --with "$changed"
    expect_count 0 '%'
}

compares_a_live_run() {
    need_jq
    local run=("$program" --device cpu --sizes 19)
    expect_exit 0 "${run[@]}" put --json
    expect_json "($(head -1 "$sample") | keys) - keys == [] and .p25_us <= .median_us and
        .median_us <= .p75_us"
    jq -c '(.median_us, .p25_us, .p75_us) /= 1e6' "$out" >"$changed"
    expect_exit 3 "${run[@]}" --compare "$changed" --json
    expect_every_line '^\{.*"benchmark": "put"'
    expect_text "$err" '^put .* 19 .*worse$'
    expect_exit 2 "${run[@]}" --compare "$changed" --procs
    expect_text "$err" 'no row is in both'

    jq -c '(.median_us, .p25_us, .p75_us) *= 1e12' "$changed" >"$work/slow.json"
    jq -c '., (.benchmark = "get")' "$work/slow.json" >"$changed"
    expect_exit 0 "${run[@]}" put --compare "$changed"
    expect_text "$err" '1 earlier results .* not named'
    jq -c '., (.bytes = 20)' "$work/slow.json" >"$changed"
    expect_exit 3 "${run[@]}" --compare "$changed"
    expect_text "$out" '^put .* 20 .* gone$'
    expect_exit 2 "${run[@]}" get --compare "$changed"
    expect_text "$err" 'nothing would be compared'
}

expect_refusal() {
    expect_exit 2 "$program" "${@:2}"
    expect_text "$err" "$1"
}

refuses_what_is_no_result() {
    expect_refusal 'cannot open .*absent' --compare "$work/absent"
    expect_refusal 'cannot read' --compare "$work"
    expect_refusal 'holds no results' --compare /dev/null
    expect_refusal '--with needs --compare' --with "$sample"
    expect_refusal '--with runs nothing' put --compare "$sample" --with "$sample"
    expect_refusal '--with runs nothing' --sizes 1K --compare "$sample" --with "$sample"
    expect_refusal '--compare is given twice' --compare "$sample" --compare "$sample"
    change "$put" '.format = 2'
    expect_refusal 'has format 2.*later' --compare "$changed"
    change "$put" '.median_us = null'
    expect_refusal 'line 2, has no time or value' --compare "$sample" --with "$changed"
    local line
    for line in 'benchmark variant bytes' '{}' "{\"benchmark\": \"put\\" \
        "$(head -c 200 "$sample")" "$(head -1 "$sample") x"; do
        printf '%s\n\n%s\n' "$(head -1 "$sample")" "$line" >"$changed"
        expect_refusal 'changed.json, line 3, is not a result' --compare "$changed"
    done
}

is_plotted() {
    local plot
    plot=$(dirname "$0")/../../scripts/plot
    command -v python3 >/dev/null || skip "python3 is not installed"
    expect_exit 2 "$plot" "$0" -o "$work/plot.svg"
    expect_text "$err" 'line 1, is not a result'
    local damage
    for damage in '.benchmark = 3' '.unit = 3' '.bytes = -5' '.median_us = -1'; do
        change "$put" "$damage"
        expect_exit 2 "$plot" "$changed" -o "$work/plot.svg"
        expect_text "$err" 'line 2, is not a result'
    done
    python3 -c 'import matplotlib' 2>/dev/null || skip "Matplotlib is not installed"
    expect_exit 0 "$plot" "$sample" -o "$work/plot.svg"
    local wanted
    for wanted in 'on one NVIDIA H200' 'Latency, one way' 'put-bandwidth, 64M' all-reduce floor; do
        expect_text "$work/plot.svg" "$wanted"
    done
    change "$put" '.model = "slow"'
    expect_exit 0 "$plot" "$changed" -o "$work/plot.svg"
    expect_text "$work/plot.svg" 'modelled at slow'
}

writes_traces_that_join() {
    CCOMM_TRACE_DIR=$work/new/folder CCOMM_TRACE_LIMIT=256K \
        expect_exit 0 "$program" --device cpu port-signal mark --procs
    expect_text "$out" '^mark +trace on'
    need_jq
    jq -s add "$work"/new/folder/*.json >"$out"
    expect_json '[.[] | select(.name == "process_name") | .args.name[:6]] | sort == ["rank 0", "rank 1"]'
    expect_json 'map(.pid) | unique | length == 2'
    expect_json '["post", "signal", "completion", "in flight"] - map(.name) == []'
}

"$test_name"
