# shellcheck shell=bash disable=SC2034 # The scripts that source this use its variables.
# What the tests of programs share. Each script is run as: SCRIPT TEST PROGRAM [DEVICE]
set -euo pipefail

test_name=$1
program=$2
device=${3:-cpu}

work=$(mktemp -d)
out=$work/out
err=$work/err
touch "$out" "$err"

clean_up() {
    local job
    for job in $(jobs -pr); do kill -KILL "$job" || true; done
    rm -rf "$work"
}
trap clean_up EXIT

fail() {
    printf '%s\n--- standard output\n%s\n--- standard error\n%s\n' "$*" "$(<"$out")" "$(<"$err")"
    exit 1
}

skip() {
    echo "skipped: $*"
    exit 77
}

# expect_exit STATUS COMMAND... keeps the command's output in $out and $err.
expect_exit() {
    local wanted=$1 status=0
    shift
    "$@" >"$out" 2>"$err" || status=$?
    if [[ $device == gpu ]] && grep -h 'no usable GPU' "$err" "$out"; then skip "it needs a GPU"; fi
    [[ $status == "$wanted" ]] || fail "$* ended with $status, not $wanted"
}

# expect_mpirun_to_succeed RANKS COMMAND...
expect_mpirun_to_succeed() {
    command -v mpirun >/dev/null || skip "mpirun is not installed"
    [[ $(mpirun --version) == *Open*MPI* ]] || skip "mpirun is not Open MPI's"
    expect_exit 0 mpirun --allow-run-as-root --oversubscribe --bind-to none -n "$@"
}

expect_text() {
    grep -Eq -- "$2" "$1" || fail "nothing matches: $2"
}

need_jq() {
    command -v jq >/dev/null || skip "jq is not installed"
}

expect_json() {
    need_jq
    [[ $(jq "$1" "$out") == true ]] || fail "this is not true: $1"
}

expect_count() {
    local count
    count=$(grep -Ec -- "$2" "$out") || true
    [[ $count == "$1" ]] || fail "$count lines, not $1, match: $2"
}

expect_every_line() {
    [[ -s $out ]] || fail "there is no output"
    if grep -Evq -- "$1" "$out"; then fail "not every line matches: $1"; fi
}
