#!/usr/bin/env bash
# Runs scripts/check-abi on a miniature of the tree, after one change at a time.
set -euo pipefail
# shellcheck source=tests/support/script.sh
source "$(dirname "$0")/../support/script.sh"
needs abidw python3

mkdir -p start/{abi,lib,scripts,include/ccomm/device/impl}
cd start
cp "$root/scripts/check-abi" scripts
cp "$root/abi/versions.map" abi
cat >include/ccomm/ccomm.h <<'END'
#pragma once
enum mode { FAST = 1, SAFE = 2 };
typedef struct config {
    unsigned long struct_size;
    int depth;
} config_t;
struct handle;
int ccomm_open(struct handle *handle, const config_t *config, enum mode mode);
END
cat >include/ccomm/device/impl/layout.h <<'END'
#define INBOX_WORDS 16u
#define LAP_BIT (1ul << 63)
typedef struct state {
    long head;
    long tail;
} state_t;
END
cat >library.c <<'END'
#include <ccomm/ccomm.h>
struct handle { int secret; };
int ccomm_open(struct handle *handle, const config_t *config, enum mode mode) { return 0; }
int ccomm_close(int how) { return 0; }
END

check() {
    cc -g -shared -fPIC -Iinclude -Wl,--version-script=abi/versions.map library.c \
        -o lib/libccomm.so || fail "the miniature does not compile"
    cp lib/libccomm.so lib/libccomm_collectives.so
    scripts/check-abi "$@" lib >../said 2>&1
}
check --refresh

# change SED_SCRIPT enters a copy with that change.
change() {
    cd "$work"
    rm -rf changed
    cp -r start changed
    cd changed
    sed -i "$1" library.c abi/versions.map include/ccomm/{ccomm,device/impl/layout}.h
    if diff -rq . ../start >/dev/null; then fail "$1 changes nothing"; fi
}

accepts() {
    change "$1"
    check || fail "it refuses $1: $(<../said)"
}

# refuses SED_SCRIPT MENTION
refuses() {
    change "$1"
    if check; then fail "it accepts $1"; fi
    grep -q incompatible ../said || fail "it breaks on $1: $(<../said)"
    grep -q "$2" ../said || fail "it does not mention $2: $(<../said)"
}

accepts '/ccomm_close/a int ccomm_new(void) { return 0; }'
accepts 's/SAFE = 2/&, NEW = 3/'
accepts 's/int depth;/& long appended;/'
accepts 's/int secret;/long other; &/'
accepts '/define INBOX_WORDS/a #define NEW_CONSTANT 1'

refuses '/ccomm_close/d' ccomm_close
refuses 's/int how/long how/' ccomm_close
refuses 's/^CCOMM_[0-9.]*/CCOMM_99/' ccomm_open
refuses 's/SAFE = 2/SAFE = 3/' SAFE
refuses 's/int depth;/long inserted; &/' inserted
refuses 's/int depth;/& int in_padding;/' in_padding
refuses 's/long head;//; s/long tail;/& long head;/' head
refuses 's/long tail;/& long appended;/' appended
refuses 's/16u/32u/' INBOX_WORDS
refuses 's/<< 63/<< 62/' LAP_BIT

check --refresh
check || fail "it refuses a fresh baseline: $(<../said)"
