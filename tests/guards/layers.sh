#!/usr/bin/env bash
# Runs scripts/check-layers on a miniature of the tree, with one include at a time.
set -euo pipefail
# shellcheck source=tests/support/script.sh
source "$(dirname "$0")/../support/script.sh"
needs python3

mkdir -p include/ccomm src/{base,links/tcp,core,collectives,new}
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
refuses include/ccomm/a.h '"base/own.h"'
refuses src/new/a.c '<stdio.h>'
