#!/usr/bin/env bash
# Prints a CUDA source with a kernel for each call that the device API declares. Its arguments are
# the kernel's own, so no path through a call can be optimised away. The argument `collectives`
# adds theirs, which doubles the time to compile it.
set -euo pipefail
include=$(dirname "$0")/../../include

echo '#include <ccomm/collectives/device.h>'
echo '#include <ccomm/device.h>'
cat "$include"/ccomm/device/*.h | tr -s '\n ' ' ' |
    grep -oE 'CCOMM_INLINE [a-z0-9_ *]+\([^)]*\);' |
    while IFS='()' read -r start parameters _; do
        name=${start##*[ *]}
        arguments=$(sed -E 's/^void$//; s/[^,]*[ *]([a-z0-9_]+)/\1/g' <<<"$parameters")
        echo "__global__ void call_$name($parameters) { $name($arguments); }"
    done
if [[ ${1-} == collectives ]]; then
    echo '__global__ void call_perform(const ccomm_plan_t *plan, uint32_t block)'
    echo '{ ccomm_coll_perform(ccomm_team_block(), plan, block); }'
fi
