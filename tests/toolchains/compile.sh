#!/usr/bin/env bash
# Compiles the public headers as a strict user would.
#   compile.sh headers COMPILER LANGUAGE STANDARD
#   compile.sh nvcc TOOLKIT ARCHITECTURE HOST_COMPILER [collectives]
#   compile.sh nvrtc TOOLKIT ARCHITECTURE [collectives]
set -euo pipefail
# shellcheck source=tests/support/script.sh
source "$(dirname "$0")/../support/script.sh"
here=$root/tests/toolchains

compile_headers() {
    needs "$1"
    local strictly=("$1" -x "$2" -std="$3" -Wall -Wextra -pedantic -Wshadow -Werror -fsyntax-only
        -I"$root/include")
    local header
    for header in "$root"/include/ccomm/{.,device,collectives}/*.h; do
        echo "#include \"$header\"" >alone
        "${strictly[@]}" alone
    done
    "$here/every_call.sh" collectives >every_call
    "${strictly[@]}" -D__global__= every_call
    "${strictly[@]}" -I"$root/tests" "$root/tests/channels/script_kernel.cu"
}

needs_toolkit() {
    [[ $1 != none ]] || skip "it needs nvcc, or CCOMM_TEST_OLDEST_CUDA if it is named \"oldest\""
    "$1/bin/nvcc" --version | grep release
    local known
    known=$("$1/bin/nvcc" --list-gpu-code)
    grep -qx "sm_$2" <<<"$known" || skip "this toolkit has no sm_$2"
}

# unoptimised TOOLKIT prints the option that skips the optimiser, which takes nearly all the time.
unoptimised() {
    if "$1/bin/nvcc" --help | grep -e --Ofast-compile >/dev/null; then echo -Ofc=max; fi
}

compile_nvcc() {
    needs_toolkit "$1" "$2"
    needs "$3"
    "$here/every_call.sh" "${@:4}" >every_call.cu
    # ptx-registers has the current optimiser take every call, and the Python package does so for
    # sm_80. What is new here is whether ptxas takes each instruction.
    local quickly
    quickly=$(unoptimised "$1")
    "$1/bin/nvcc" -std=c++17 -arch="sm_$2" -ccbin="$3" -Werror=all-warnings ${quickly:+"$quickly"} \
        -Xcompiler=-Wall,-Wextra,-Werror -I"$root/include" -c every_call.cu
}

compile_nvrtc() {
    needs_toolkit "$1" "$2"
    local target=("$1"/targets/*)
    [[ -e ${target[0]}/include/nvrtc.h ]] || skip "there is no NVRTC in $1/targets"
    cc -I"${target[0]}/include" -I"$root/tests" -DSOURCE_ROOT="\"$root\"" "$here"/nvrtc{,_main}.c \
        -o nvrtc -L"${target[0]}/lib" -lnvrtc -Wl,--disable-new-dtags,-rpath,"${target[0]}/lib"
    "$here/every_call.sh" "${@:3}" >every_call.cu
    # NVRTC shares its optimiser with nvcc, which other tests run on these calls.
    local quickly
    quickly=$(unoptimised "$1")
    ./nvrtc "$PWD/every_call.cu" "$2" ${quickly:+"$quickly"}
    ./nvrtc "$here/nvrtc_kernel.cu" "$2"
    local order
    for order in -D -U; do
        ./nvrtc "$here/nvrtc_neighbours.cu" "$2" "${order}CCOMM_FIRST" -I"${target[0]}"/include{,/cccl}
    done
}

"compile_$1" "${@:2}"
