#!/usr/bin/env bash
# run.sh LIBRARY PROGRAM runs one of these programs on the libnccl.so.2 beside libccomm_nccl.so.
set -euo pipefail
library=$(dirname "$1")/ccomm-nccl/libnccl.so.2 program=$(dirname "$(readlink -f "$0")")/$2.py

if ! nvidia-smi -L >/dev/null 2>&1; then
    echo "skipped: there is no GPU"
    exit 77
fi
if ! python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; then
    echo "skipped: python3 has no PyTorch"
    exit 77
fi

# torchrun would end the survivors of a kill, so that program starts its own ranks.
launcher=(-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 3)
if [[ $2 == recovery ]]; then
    launcher=()
fi

log=$(mktemp)
trap 'rm -f "$log"' EXIT
LD_PRELOAD=$library NCCL_DEBUG=WARN PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 \
    python3 "${launcher[@]}" "$program" 2>&1 | tee "$log"
grep -q "served by ccomm" "$log"
