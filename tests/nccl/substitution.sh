#!/usr/bin/env bash
# substitution.sh OURS REAL CALLER checks that libccomm_nccl can stand in for the real libnccl.
set -euo pipefail
ours=$1 real=$2 caller=$3

exports() {
    nm -D --defined-only "$1" | awk '{ print $3 }' | sort
}

echo "== It exports all that this NCCL does"
if comm -23 <(exports "$real" | grep -E '^p?nccl') <(exports "$ours") | grep .; then
    exit 1
fi

export CUDA_VISIBLE_DEVICES='' NCCL_DEBUG=VERSION

# served VARIABLE=VALUE
served() {
    local output
    output=$(env "$1" "$caller" 2>&1) || { echo "$output" && return 1; }
    grep "served by ccomm" <<<"$output"
}

echo "== Preloaded"
served LD_PRELOAD="$ours"
echo "== As a replacement"
served LD_LIBRARY_PATH="$(dirname "$ours")/ccomm-nccl"
