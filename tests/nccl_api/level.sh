#!/usr/bin/env bash
# level.sh CC LIBRARY TWIN [FOLDER] compares both libraries with the NCCL of scripts/fetch-nccl.
set -euo pipefail
cc=$1 libraries=("$2" "$3") nccl=${4-}
# shellcheck source=tests/support/script.sh
source "$(dirname "$(readlink -f "$0")")/../support/script.sh"
[[ $nccl ]] || skip "the build lacks -DCCOMM_TEST_NCCL_LEVEL=\$(scripts/fetch-nccl)"

for library in "${libraries[@]}"; do
    echo "== $library exports what NCCL does, and nothing else"
    diff <(grep -E '^p?nccl' "$nccl/exports" | sort) \
        <(nm -D --defined-only --format=just-symbols "$library" | grep -v '^_' | sort)
done

echo "== Sizes, values and prototypes agree"
# NCCL's host declarations need only these of CUDA's.
cat >cuda_runtime.h <<END
#include <stddef.h>
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
typedef int CUmemLocationType;
END
touch cuda.h cuda_fp16.h
"$cc" -std=gnu11 -DHEADER_IS_AT_LEVEL -DNCCL_OS_LINUX -w -I"$root/src" -I"$root/tests" -I"$root/include" \
    -isystem . -isystem "$nccl/include" "$root"/tests/nccl/{test_header,installed_facts}.c \
    "${libraries[0]}" -Wl,-rpath,"$(dirname "${libraries[0]}")" -lcmocka -o compare
./compare
