#!/bin/bash
# fuzz.sh bootstrap|tcp FOLDER [LIBFUZZER_FLAG...] builds a fuzzer in FOLDER, and runs it there.
# For a long run, give it -max_total_time=SECONDS. CLANG names the compiler.
set -eu

root=$(realpath "$(dirname "$0")/../..")
target=$1
mkdir -p "$2"
cd "$2"
shift 2

clang=${CLANG:-$(command -v clang-22 || echo clang)}
compile=("$clang" -std=c11 -D_GNU_SOURCE -g -O1 "-fsanitize=fuzzer,address,undefined"
    -fno-sanitize-recover=all -I"$root/include" -I"$root/src" -I"$root/tests")
if ! why=$("${compile[@]}" -x c - -o probe 2>&1 <<<'int LLVMFuzzerTestOneInput(void) { return 0; }'); then
    echo "skipped, because it needs clang with libFuzzer (libclang-rt-dev): $why"
    exit 77
fi

sources=("$root/tests/fuzz/${target}_fuzz.c" "$root"/src/base/*.c
    "$root"/src/bootstrap/{framed_socket,group,protocol}.c)
if [ "$target" = bootstrap ]; then
    sources+=("$root/src/bootstrap/split.c")
else
    mapfile -t below < <(find "$root"/src/{device,links} -name '*.c' -not -path '*/verbs/*')
    sources+=("$root/tests/tcp/node.c" "$root"/src/links/verbs/{absent,topology}.c "${below[@]}"
        "$root/src/bootstrap/link_sockets.c")
fi
"${compile[@]}" "${sources[@]}" -o "$target"
# By default a crash gives 77, which would count as a skip.
exec "./$target" -error_exitcode=1 -use_value_profile=1 -len_control=0 -max_len=1024 "$@"
