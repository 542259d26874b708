#!/usr/bin/env bash
# run.sh LIBRARY CLIENT runs CLIENT_collectives.py as two processes, with LIBRARY preloaded.
set -euo pipefail
library=$(readlink -f "$1") client=$2
program=$(dirname "$(readlink -f "$0")")/${client}_collectives.py
# shellcheck source=tests/support/script.sh
source "$(dirname "$(readlink -f "$0")")/../../support/script.sh"

nvidia-smi -L >/dev/null 2>&1 || skip "there is no GPU"
python3 -c "import importlib.util as u, sys; sys.exit(not u.find_spec('$client'))" ||
    skip "python3 has no $client"

ranks=()
for rank in 0 1; do
    LD_PRELOAD=$library NCCL_DEBUG=WARN PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1 \
        CUPY_CACHE_DIR=$work/cupy timeout 120 python3 "$program" $rank "$work" >"log$rank" 2>&1 &
    ranks+=($!)
done
status=0
for rank in 0 1; do
    wait "${ranks[rank]}" || status=$?
    sed "s/^/rank $rank: /" "log$rank"
done
((status == 0)) || fail "a rank ended with status $status"
for rank in 0 1; do
    grep -q "served by ccomm" "log$rank" || fail "rank $rank did not run on ccomm"
done
