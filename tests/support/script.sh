# shellcheck shell=bash
# What the tests of tools share. It leaves the script in an empty folder, which goes when it ends.

# shellcheck disable=SC2034 # For the scripts.
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
work=$(realpath "$(mktemp -d)")
trap 'rm -rf "$work"' EXIT
cd "$work" || exit

fail() {
    echo "$*"
    exit 1
}

skip() {
    echo "skipped, because $*"
    exit 77
}

needs() {
    local program
    for program; do
        command -v "$program" >/dev/null || skip "there is no $program"
    done
}
