#!/usr/bin/env bash
# shared_library.sh LIBRARY HEADER_FOLDER [SANITIZERS]
# The library exports what its headers declare and nothing else, and needs libc alone.
set -euo pipefail
library=$1 headers=$2 sanitizers=${3:-}

declared=$(find "$headers" -name '*.h' -exec cat {} + | tr '\n' ' ' | grep -oE 'CCOMM_API [a-z0-9_ *]+\(' |
    grep -oE 'ccomm_[a-z0-9_]+\($' | tr -d '(' | sort -u)
exported=$(nm -D --defined-only "$library" | awk '$2 != "A" { sub(/@.*/, "", $3); print $3 }' | sort -u)
if ! diff <(echo "$declared") <(echo "$exported"); then
    echo "the headers declare (<) other functions than the library exports (>)"
    exit 1
fi

# Before 2.34, glibc came in several files.
allowed='libc|libdl|libpthread|ld-linux[-a-z0-9_]*'
if [[ $sanitizers ]]; then
    allowed+='|lib(a|t|ub)san'
fi
needed=$(readelf -d "$library" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p')
if grep -vE "^($allowed)\.so" <<<"$needed"; then
    echo "the library needs more than libc"
    exit 1
fi
