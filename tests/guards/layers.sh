#!/usr/bin/env bash
# Runs scripts/check-layers on a miniature of the tree, with one include or one cycle at a time.
set -euo pipefail
# shellcheck source=tests/support/script.sh
source "$(dirname "$0")/../support/script.sh"
needs python3

mkdir -p include/ccomm src/{base,device/cuda,links/tcp,core,collectives,new}
touch include/ccomm/{types,collectives}.h src/{base,core}/own.h src/base/parse.h

# check FILE HEADER
check() {
    echo "#include $2" >"$1"
    "$root/scripts/check-layers" "$1" 2>said
}

accepts() {
    check "$@" || fail "it refuses: $(<said)"
}

refuses() {
    if check "$@"; then fail "it lets $1 include $2"; fi
    grep -q "^$1:" said || fail "it does not name $1: $(<said)"
}

accepts src/core/a.c '"base/own.h"'
accepts src/core/a.c '"own.h"'
accepts src/links/tcp/a.c '<ccomm/types.h>'
accepts src/base/a.c '<stdio.h>'
accepts src/collectives/a.c '<ccomm/collectives.h>'
accepts src/collectives/a.c '"../base/parse.h"'

refuses src/links/tcp/a.c '"core/own.h"'
refuses src/links/tcp/a.c '<core/own.h>'
refuses src/base/a.c '"../core/own.h"'
refuses src/core/a.c '<ccomm/collectives.h>'
refuses src/collectives/a.c '"base/own.h"'
refuses src/base/parse.c '"own.h"'
refuses src/device/cuda/loader.c '"base/own.h"'
refuses include/ccomm/a.h '"base/own.h"'
refuses src/new/a.c '<stdio.h>'

# finds_cycle MENTION FILE... checks the files together.
finds_cycle() {
    if "$root/scripts/check-layers" "${@:2}" 2>said; then fail "it misses the cycle: $1"; fi
    grep -q "lies on a cycle" said || fail "it finds no cycle: $(<said)"
    grep -q "$1" said || fail "it does not say \"$1\": $(<said)"
}

finds_no_cycle() {
    "$root/scripts/check-layers" "$@" 2>said || fail "it refuses: $(<said)"
}

rm -r src
mkdir -p src/base
cd src/base
echo '#include "one.h"' >one.c
echo '#include "two.h"' >one.h
echo '#include "three.h"' >two.h
touch three.h
cd ../..
finds_no_cycle src/base/*
echo '#include "one.h"' >src/base/three.c
finds_cycle 'src/base/three.c:1 includes src/base/one.h' src/base/two.h

# Two files that share a header need each other only if each names what the other defines.
rm src/base/*
printf 'int low(void);\nint high(int first,\n         int low);\nextern int table;\n' >src/base/all.h
printf '#include "all.h"\nint table = 1;\nint high(void)\n{\n    return low();\n}\n' >src/base/high.c
low_returns() {
    printf '#include "all.h"\nint low(void)\n{\n    return %s;\n}\n' "$1" >src/base/low.c
}
low_returns 'ops->high() + ops.high /* high() */ + *"high"'
finds_no_cycle src/base/*
low_returns 'high()'
finds_cycle 'src/base/low.c uses high of src/base/high.c' src/base/*
low_returns 'table'
finds_cycle 'src/base/low.c uses table of src/base/high.c' src/base/*
