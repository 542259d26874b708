#!/usr/bin/env bash
# Runs scripts/check-abi on a miniature of the tree, after one change at a time.
set -euo pipefail
# shellcheck source=tests/support/script.sh
source "$(dirname "$0")/../support/script.sh"
needs abidw python3

mkdir -p start/{abi,lib,scripts,include/ccomm/{collectives,device/impl}}
cd start
cp "$root/scripts/check-abi" scripts
touch abi/{channels,plans,types}.txt
echo 'CCOMM_0.1 { global: ccomm_*; local: *; };' >abi/versions.map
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
#pragma once
#define CCOMM_LAYOUT_VERSION 1
#define INBOX_WORDS 16u
#define LAP_BIT (1ul << 63)
#define LAP(position, depth) (((position) & (depth)) ? 0 : LAP_BIT)
enum cause { AWAIT = 1, RANGE = 2 };
typedef struct state {
    long head;
    long tail;
    long unused[2];
} state_t;
typedef struct ccomm_impl_fault {
    long status;
} fault_t;
static inline long slot_of(long count)
{
    return count % 8;
}
END
cat >include/ccomm/collectives/types.h <<'END'
#define CCOMM_COLL_LAYOUT_VERSION (CCOMM_LAYOUT_VERSION * 1000 + 1)
#define CCOLL_TILE_BYTES 512u
typedef struct ccomm_plan {
    int blocks;
} plan_t;
END
cat >library.c <<'END'
#include <ccomm/ccomm.h>
#include <ccomm/collectives/types.h>
#include <ccomm/device/impl/layout.h>
struct handle { int secret; };
int ccomm_open(struct handle *handle, const config_t *config, enum mode mode) { return 0; }
int ccomm_close(int how) { return 0; }
int ccomm_get(state_t *state, plan_t *plan) { return 0; }
END

check() {
    cc -g -shared -fPIC -Iinclude -Wl,--version-script=abi/versions.map library.c \
        -o lib/libccomm.so || fail "the miniature does not compile"
    cp lib/libccomm.so lib/libccomm_collectives.so
    scripts/check-abi "$@" lib >../said 2>&1
}
check --refresh || fail "it writes no baseline: $(<../said)"

# change SED_SCRIPT enters a copy with that change.
change() {
    cd "$work"
    rm -rf changed
    cp -r start changed
    cd changed
    sed -i "$1" library.c abi/versions.map \
        include/ccomm/{ccomm,collectives/types,device/impl/layout}.h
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

# refuses_until_refreshed SED_SCRIPT MENTION
refuses_until_refreshed() {
    refuses "$@"
    check --refresh || fail "it cannot be refreshed after $1: $(<../said)"
    check || fail "it refuses a fresh baseline after $1: $(<../said)"
}

# refuses_for_good SED_SCRIPT MENTION
refuses_for_good() {
    refuses "$@"
    if check --refresh; then fail "a refresh allows $1"; fi
    diff -r abi ../start/abi || fail "a refused refresh changed the baseline"
}

raise_channels='s/define CCOMM_LAYOUT_VERSION 1/define CCOMM_LAYOUT_VERSION 2/'
raise_plan='s/1000 + 1/1000 + 2/'

# All at once, since a refusal of any one fails.
accepts '/ccomm_close/a int ccomm_new(void) { return 0; }
    s/^CCOMM_0.1 .*/CCOMM_0.1 { global: ccomm_open; ccomm_close; ccomm_get; };\nCCOMM_0.2 { global: ccomm_*; local: *; } CCOMM_0.1;/
    s/SAFE = 2/&, NEW = 3/
    s/int depth;/& long appended;/
    s/int secret;/long other; &/'
accepts "$raise_channels"'
    s/RANGE = 2/&, CLOSED = 3/
    s/long unused\[2\];/int version; int flags; long unused;/
    s/long status;/& long appended;/
    s/position/at/g
    s/count % 8/count%8 \/* The same. *\//
    /define INBOX_WORDS/a #define NEW_CONSTANT 1\n#define NEW_MACRO(x) (x)
    /^} fault_t/a static inline int new_function(void) { return 1; }'

refuses '/ccomm_close/d' ccomm_close
refuses 's/^CCOMM_[0-9.]*/CCOMM_99/' ccomm_open
refuses 's/SAFE = 2/SAFE = 3/' SAFE
refuses 's/int depth;/long inserted; &/' inserted
refuses 's/int depth;/& int in_padding;/' in_padding
refuses_until_refreshed 's/int how/long how/' ccomm_close

refuses 's/long head;//; s/long tail;/& long head;/' head
refuses 's/long tail;/unsigned long tail;/' tail
refuses 's/long unused\[2\];/& long appended;/' 'state was'
refuses 's/<< 63/<< 62/' LAP_BIT
refuses 's/RANGE = 2/RANGE = 3/' RANGE
refuses 's/VERSION 1/VERSION 0/' CCOMM_LAYOUT_VERSION
refuses '/define LAP(/d' 'LAP has gone'
refuses 's/count % 8/count % 16/' slot_of
refuses_for_good "$raise_channels; s/16u/32u/" INBOX_WORDS
refuses_for_good "$raise_channels; s/? 0 : LAP_BIT/? LAP_BIT : 0/" 'LAP was'

refuses_for_good "$raise_channels; s/512u/256u/" CCOLL_TILE_BYTES
refuses_until_refreshed "$raise_plan; s/int blocks;/long first; &/" blocks
