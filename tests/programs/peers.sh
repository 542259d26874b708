#!/usr/bin/env bash
# Tests of tools/bench/peers/compare. MPS, mpirun and the measuring programs are faked, as they need a GPU.
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"
command -v python3 >/dev/null || skip "python3 is not installed"
export PATH=$work/bin:$PATH PYTHONDONTWRITEBYTECODE=1
mkdir "$work/bin" "$work/lib"

# fake NAME LINE... writes a program.
fake() {
    printf '%s\n' '#!/bin/sh' "${@:2}" >"$work/bin/$1"
    chmod +x "$work/bin/$1"
}

# figure BENCHMARK VARIANT BYTES UNIT VALUE prints the command by which a driver would report it.
figure() {
    printf "echo '{\"benchmark\": \"%s\", \"variant\": \"%s\", \"bytes\": %s, \"unit\": \"%s\", \"value\": %s}'" "$@"
}

compare() {
    expect_exit "$1" "$program" --build "$work" "${@:2}"
}

fake nvidia-cuda-mps-control "[ \"\$1\" ] || tee -a $work/mps | sed -n 's/^get_server.*/7/p; s/^get_client.*/8/p'"
fake peer-ccomm "$(figure put '' 1024 us 2)" "$(figure put-bandwidth 1x256 64 GB/s 30)"

gives_each_peer_its_best() {
    fake peer-nccl "$(figure put '' 1024 us 3)" "$(figure put-bandwidth 1x256 64 GB/s 10)"
    fake peer-nvshmem "if [ \$1 = tma ]; then $(figure put '' 1024 us 1); else" \
        "$(figure put '' 1024 us 4); $(figure put-bandwidth 1x256 64 GB/s 20); fi"
    compare 0 'memory.*' 'tma.*'
    expect_text "$out" '^\| .put., 1 KiB \| µs \| 2.00 \|  \|  \| 1.00 \| 3.00 \| \*\*0.50\*\* \|$'
    expect_text "$out" '^\| .put-bandwidth., 1x256 \| GB/s \| 30.0 \|  \|  \| 20.0 \| 10.0 \| 1.50 \|$'
    compare 1 'memory.mscclpp'
    expect_text "$err" 'no run matches memory.mscclpp'
}

drops_wrong_results_of_nccl_tests() {
    # Each library is a file of the rows that it gives.
    printf '%s 1 float sum -1 %s 0 0 0 9 0 0 %s\n' 1024 2 0 4096 8 0 >"$work/lib/libccomm_nccl.so"
    printf '%s 1 float sum -1 %s 0 0 0 9 0 0 %s\n' 1024 6 0 4096 1 5 >"$work/lib/theirs"
    # shellcheck disable=SC2016 # The fake expands it.
    fake mpirun 'cat "${LD_LIBRARY_PATH%%:*}/libnccl.so.2"'
    compare 0 --nccl-tests "$work" --nccl "$work/lib/theirs" 'all-reduce.2.*'
    expect_text "$out" '2 ranks, 1 KiB \| µs \| 2.00 [ |]+ 6.00 \| 3.00 \|$'
    expect_text "$out" '2 ranks, 4 KiB \| µs \| 8.00 [ |]+$'
    expect_text "$out" '2 ranks, geometric mean \| µs \| 4.00 [ |]+$'
}

goes_on_after_a_peer_hangs() {
    fake peer-mscclpp "$(figure put '' 1024 us 3)" 'exec sleep 100'
    compare 1 --limit 0.5 memory.mscclpp memory.ccomm
    expect_text "$err" 'memory.mscclpp: .*FAILED with no end within 0.5 s'
    expect_text "$work/mps" '^terminate_client 7 8$'
    expect_text "$out" '1 KiB \| µs \| 2.00 \|  \| 3.00 \|'
}

"$test_name"
