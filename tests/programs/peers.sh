#!/usr/bin/env bash
# Tests of tools/bench/peers/compare. MPS and the measuring programs are faked, as they need a GPU.
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"
command -v python3 >/dev/null || skip "python3 is not installed"
export PATH=$work/bin:$PATH PYTHONDONTWRITEBYTECODE=1
logs=$work/peer-logs
mkdir "$work/bin" "$work/lib" "$logs"

# fake NAME LINE... writes a program.
fake() {
    printf '%s\n' '#!/bin/sh' "${@:2}" >"$work/bin/$1"
    chmod +x "$work/bin/$1"
}

# row BENCHMARK VARIANT BYTES UNIT VALUE prints what a driver of a device API would.
row() {
    printf '{"benchmark": "%s", "variant": "%s", "bytes": %s, "unit": "%s", "value": %s, "setting": ""}\n' "$@"
}

# figure takes the same, and prints the command by which a fake would report it.
figure() {
    echo "echo '$(row "$@")'"
}

# collective BENCHMARK TYPE BYTES BUFFERS LAUNCH MICROSECONDS SETTING prints what its driver would.
collective() {
    printf '{"benchmark": "%s", "ranks": 2, "type": "%s", "bytes": %s, "buffers": "%s", "launch": "%s", "us": %s, "setting": "%s"}\n' "$@"
}

# log RUN [GPU] makes a log of its input.
log() {
    { echo "comparison log, format 1, from ${2:-H200}" && cat; } >"$logs/$1.log"
}

compare() {
    expect_exit "$1" "$program" --build "$work" "${@:2}"
}

expect_line() {
    grep -Fxq -- "$1" "$out" || fail "there is no line: $1"
}

fake nvidia-cuda-mps-control "[ \"\$1\" ] || tee -a $work/mps | sed -n 's/^get_server.*/7/p; s/^get_client.*/8/p'"
fake nvidia-smi 'echo H200'
fake peer-ccomm "$(figure put '' 1024 us 2)" "$(figure put-bandwidth 1x256 64 GB/s 30)"

gives_each_peer_its_best() {
    fake peer-nccl "$(figure put '' 1024 us 3)" "$(figure put-bandwidth 1x256 64 GB/s 10)"
    fake peer-nvshmem "if [ \$1 = tma ]; then $(figure put '' 1024 us 1); else" \
        "$(figure put '' 1024 us 4); $(figure put-bandwidth 1x256 64 GB/s 20); fi"
    compare 0 'memory.*' 'tma.*'
    expect_text "$out" '^\| .put., 1 KiB \| µs \| 2.00 \|  \|  \| 1.00 \| 3.00 \| \*\*0.50\*\* \|$'
    expect_text "$out" '^\| .put-bandwidth., 1x256 \| GB/s \| 30.0 \|  \|  \| 20.0 \| 10.0 \| 1.50 \|$'
    compare 1 'memory.mscclpp'
    expect_text "$err" 'cannot run memory.mscclpp: there is no .*/peer-mscclpp'
    compare 1 'memroy.*'
    expect_text "$err" 'no run matches memroy'
}

compares_ports_like_with_like() {
    { row port-signal dma 0 us 6 && row port-signal 'dma, flag on host' 0 us 3; } | log dma.ccomm
    row port-signal dma 0 us 5.4 | log dma.mscclpp
    printf '{"benchmark": "port-signal", "variant": "%s", "link": "dma", "bytes": 8, "unit": null, "floor_us": %s, "floor_value": null, "wrong": 0}\n' \
        'flag on device' 5 'flag on host' 2 'all on host' 1 | log floors.dma
    compare 0 --table
    expect_text "$out" '^\| .port-signal., dma \| µs \| 6.00 \| 5.00 \| 5.40 [ |]+ \*\*0.90\*\* \|$'
    expect_text "$out" '^\| .port-signal., dma, flag on host \| µs \| 3.00 \| 2.00 [ |]+$'
}

compares_collectives_alike() {
    local call=(all-reduce fp32 1024)
    collective "${call[@]}" plain graph 10 a "${call[@]}" registered graph 5 b \
        "${call[@]}" windows graph 6 c "${call[@]}" plain eager 20 d \
        "${call[@]}" windows eager 16 e | log all-reduce.2.ccomm
    collective "${call[@]}" plain graph 4 f | log all-reduce.2.ccomm.ordered
    collective "${call[@]}" plain graph 30 g "${call[@]}" windows graph 7 h \
        "${call[@]}" plain eager 50 i "${call[@]}" windows eager 24 j | log all-reduce.2.nccl
    collective "${call[@]}" plain graph 9 k | log all-reduce.2.nccl.capture
    collective "${call[@]}" windows graph 2 l | log all-reduce.2.nccl.ordered
    collective "${call[@]}" plain graph 25 m "${call[@]}" registered graph 8 n | log all-reduce.2.mscclpp
    compare 0 --table --all
    local cell="| \`all-reduce\`, 2 ranks, fp32, 1 KiB |"
    expect_line "$cell any buffers | 5.00 | 8.00 | 7.00 | 1.40 | registered, b | windows, h |"
    expect_line "$cell plain buffers | 10.0 | 25.0 | 30.0 | 2.50 | plain, a | plain, m |"
    expect_line "$cell plain buffers that peers register at capture | 10.0 | 8.00 | 9.00 | **0.80** | plain, a | registered, n |"
    expect_line "$cell eager, plain buffers | 20.0 |  | 50.0 | 2.50 | plain, d | plain, i |"
    expect_line "$cell eager, any buffers | 16.0 |  | 24.0 | 1.50 | windows, e | windows, j |"
    expect_line "$cell ordered replays | 4.00 |  | 2.00 | **0.50** | plain, f | windows, l |"
    expect_line "| \`all-reduce\` | 2 | 5.00 / 1.40 |"
}

sums_up_each_group() {
    local ours=() theirs=() size
    # cell BENCHMARK TYPE BYTES LEAD
    cell() {
        ours+=("$1" "$2" "$3" windows graph 1 '')
        theirs+=("$1" "$2" "$3" windows graph "$4" '')
    }
    cell all-reduce fp32 1024 8
    cell all-reduce fp32 $((64 << 20)) 0.5
    cell all-reduce fp32 $((256 << 20)) 0.25
    cell all-reduce bf16 1024 0.75
    cell broadcast fp32 1024 3
    # The mean is against the best peer in each cell, and a cell that no peer has does not count.
    collective "${ours[@]}" all-reduce fp32 4096 windows graph 1 '' | log all-reduce.2.ccomm
    collective "${theirs[@]}" | log all-reduce.2.nccl
    collective all-reduce fp32 1024 registered graph 4.5 '' | log all-reduce.2.mscclpp
    for size in 1024 65536 262144; do row packet '' $size us 2; done | log memory.ccomm
    { row packet '' 1024 us 1 && row packet '' 65536 us 4 && row packet '' 262144 us 0.1; } | log memory.nccl
    row put-bandwidth 32x256 64 GB/s 90 put-bandwidth 8x256 64 GB/s 9 >>"$logs/memory.ccomm.log"
    row put-bandwidth 32x256 64 GB/s 100 put-bandwidth 8x256 64 GB/s 100 | log tma.nvshmem
    compare 0 --table
    expect_text "$out" 'up to 64 MiB \| 2 \| 1.50 \| \*\*0.50\*\* \| .all-reduce., 2 ranks, fp32, 64 MiB, to NCCL \|$'
    expect_text "$out" '^\| the same at 256 MiB \| 1 \| \*\*0.25'
    expect_text "$out" '^\| sums in bf16 \| 1 \| \*\*0.75'
    expect_text "$out" '^\| broadcast \| 1 \| 3.00'
    expect_text "$out" '^\| packets, 1 to 64 KiB \| 2 \| 1.00 \| \*\*0.50\*\* \| .packet., 1 KiB, to NCCL'
    expect_text "$out" '^\| a put by 32 blocks of 256 \| 1 \| \*\*0.90\*\* .* to NVSHMEM'
}

shares_processes_and_reuses_logs() {
    # Each library is a file of what the driver would print for it.
    local ccomm=$work/lib/libccomm_nccl.so nccl=$work/lib/libnccl.so.2
    # shellcheck disable=SC2016 # The fake expands these.
    fake peer-collectives 'echo "$NCCL_GRAPH_MIXING_SUPPORT $NCCL_GRAPH_REGISTER $*" >>'"$work/started" \
        'while [ "$1" != --library ]; do shift; done; cat "$2"'
    {
        collective all-reduce fp32 1024 plain graph 6 '' && echo 'end of all-reduce'
        collective all-gather fp32 1024 plain graph 8 '' && echo 'end of all-gather'
    } | tee "$ccomm" >"$nccl"
    compare 0 --nccl "$nccl" 'all-reduce.2.*' 'all-gather.2.*'
    cp "$work/started" "$out"
    expect_count 5 '--ranks 2 .* all-reduce all-gather$'
    expect_count 5 .
    expect_count 2 '^0 0 .* --eager '
    expect_count 1 '^0 1 --tune .* --plain '
    expect_count 2 '^1 1 '

    collective all-reduce fp32 1024 plain graph 2 '' >"$ccomm"
    compare 0 all-reduce.2.ccomm
    expect_line "| \`all-reduce\` | 2 | 2.00 / 3.00 |"
    expect_line "| \`all-gather\` | 2 | 8.00 / 1.00 |"
    compare 1 all-reduce.2.nccl
    expect_text "$err" 'it needs --nccl'
}

warns_of_doubtful_logs() {
    { row put '' 1024 us 2 && echo '{"benchmark": "put", "variant": "", "by'; } | log memory.ccomm
    { row put '' 1024 us 4 && echo 'FAILED: exit status 1'; } | log memory.nccl H100
    row put '' 1024 us 1 >"$logs/memory.mscclpp.log"
    compare 0 --table
    expect_text "$out" '1 KiB \| µs \| 2.00 [ |]+ 4.00 \| 2.00 \|$'
    expect_text "$out" '^These runs have no log: memory.nvshmem, .* more.$'
    expect_text "$out" 'another format, .*: memory.mscclpp.$'
    expect_text "$out" '^These runs failed, .*: memory.nccl.$'
    expect_text "$out" 'different GPUs: H100, H200.$'
}

goes_on_after_a_peer_hangs() {
    fake peer-mscclpp-collectives "echo '$(collective all-reduce fp32 1024 plain graph 3 '')'" \
        'echo end of all-reduce' 'exec sleep 100'
    collective all-reduce fp32 1024 plain graph 2 '' | log all-reduce.2.ccomm
    compare 1 --limit 1 '*.2.mscclpp' memory.ccomm
    expect_text "$err" '^\*.2.mscclpp: .*FAILED with no output for 1 s'
    expect_text "$work/mps" '^terminate_client 7 8$'
    expect_text "$out" '^These runs failed, .*: all-gather.2.mscclpp.$'
    expect_line "| \`all-reduce\` | 2 | 2.00 / 1.50 |"
    expect_text "$out" '1 KiB \| µs \| 2.00 \|'
}

"$test_name"
