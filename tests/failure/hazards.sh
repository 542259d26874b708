#!/bin/bash
# hazards.sh TEST_FAILURE runs the groups of test_hazards.c side by side, in a process each. A stall
# costs its test the patience, and a group ends at its second failure.
set -u
program=$(realpath "$1")
# shellcheck source=tests/support/script.sh
source "$(dirname "$0")/../support/script.sh"

groups=(stream immediate dma_vmm dma_malloc tcp_vmm tcp_malloc)
declare -A pids
for group in "${groups[@]}"; do
    "$program" --hazards --device gpu --patience 10 --max-failures 2 --times "hazard_${group}_" \
        >"$group.log" 2>&1 &
    pids[$group]=$!
done

result=0
for group in "${groups[@]}"; do
    wait "${pids[$group]}"
    status=$?
    cat "$group.log"
    if ((status != 0 && result != 1)); then
        result=$((status == 77 ? 77 : 1))
    fi
done
exit "$result"
