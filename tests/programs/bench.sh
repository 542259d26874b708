#!/bin/bash
# ccomm-bench as its users see it.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/checks.sh"

usual=(signal counter put get put-bandwidth packet ring port-signal port-put port-rate host-put)
collectives=(all-reduce reduce-scatter all-gather broadcast reduce gather scatter all-to-all
    all-to-all-v)
number='[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?'
positive='[0.]*[1-9][-+0-9.e]*'
member="\"[a-z0-9_]+\": (\"[^\"]*\"|$number|null)"

bench() {
    "$program" --device "$device" "$@"
}

expect_good_rows() {
    expect_every_line "^\\{$member(, $member)*\\}\$"
    local wanted
    for wanted in '"benchmark": "[a-z-]+"' "\"device\": \"$device\"" '"link": "(memory|dma)"' \
        "\"ranks\": $1," '"bytes": [0-9]+,' "\"median_us\": $positive," "\"p99_us\": $positive," \
        "\"floor_us\": $positive," "\"ratio\": $positive," '"wrong": 0,'; do
        expect_every_line "$wanted"
    done
}

expect_all_usual() {
    local name
    for name in "${usual[@]}"; do expect_text "$out" "\"benchmark\": \"$name\""; done
}

lists_and_explains_itself() {
    local name
    expect_exit 0 bench --list
    for name in "${usual[@]}" cost mesh; do expect_count 1 "^$name\$"; done
    expect_exit 0 bench --help
    expect_text "$out" '--sizes'
}

expect_refusal() {
    expect_exit 2 bench "${@:2}"
    expect_text "$err" "$1"
    [[ ! -s $out ]] || fail "a refused command printed results"
}

names_each_mistake() {
    expect_refusal 'sgnal.*signal' sgnal
    expect_refusal 'frobnicate' --frobnicate
    expect_refusal 'sizes' --sizes
    expect_refusal '--device.*tpu' --device tpu
    expect_refusal '--link.*pigeon' --link pigeon
    expect_refusal '--ranks' --ranks 0
    expect_refusal '--ranks.*two' --ranks two
    expect_refusal '--sizes.*-1' --sizes -1
    expect_refusal '--sizes.*12q' --sizes 1,12q
    local sizes
    for sizes in 1,,2 '1,' ,1 '' '1, ,2'; do expect_refusal '--sizes.*empty item' --sizes "$sizes"; done
    for sizes in 1,024 4,096K 1,048,576 010 1.000 16,384 1K,65,536 8,192,1M 16,777,216; do
        expect_refusal '--sizes.*thousands separator' --sizes "$sizes"
    done
    expect_refusal '--ranks.*leading zero' --ranks 010
    expect_refusal '--rounds would have no effect' put --rounds 5
    expect_refusal '--duration would have no effect' put --duration 1s
    expect_refusal '--nodes would have no effect' recovery --nodes 2
    expect_refusal '--sizes.*limit' --sizes 17G
    expect_refusal '--sizes.*at most' --sizes "$(seq -s, 65)"
    expect_exit 1 env CCOMM_TIMEOUT=soon "$program" signal
    expect_text "$err" 'CCOMM_TIMEOUT.*soon'
    expect_exit 1 env CUDA_VISIBLE_DEVICES= "$program" signal --device gpu
    expect_text "$err" 'no usable GPU.*--device cpu'
}

accepts_ordinary_spellings() {
    expect_exit 0 bench ' Port-Put' --device=' CPU ' --link DMA --sizes ' 2k, 2 KiB ' --json
    expect_good_rows 2
    expect_count 2 '"bytes": 2048,'
    expect_exit 0 bench reduce --sizes 64,512,16B,384B,1,100 --json
    expect_count 6 '"bytes": (64|512|16|384|1|100),'
    expect_text "$err" 'is 6 sizes'
}

prints_a_table_by_default() {
    local name
    expect_exit 0 bench --sizes 4K
    expect_text "$out" '2 ranks \(threads\)'
    expect_text "$out" '^benchmark .* median us +p99 us +floor us +ratio +wrong$'
    for name in "${usual[@]}"; do expect_text "$out" "^$name .* $number +$number +0( |\$)"; done
    [[ ! -s $err ]] || fail "progress belongs on a terminal alone"
}

measures_odd_sizes_as_threads() {
    expect_exit 0 bench "${usual[@]}" --json --sizes 1,4099
    expect_good_rows 2
    expect_all_usual
    expect_count 2 '"benchmark": "packet".*"bytes": 4099,'
}

expect_floorless() {
    local name
    for name in "$@"; do expect_text "$out" "\"benchmark\": \"$name\""; done
    expect_every_line '"median_us": [0-9].*"floor_us": null.*"wrong": 0,'
}

measures_any_size_through_pipes_and_bulk_copies() {
    expect_exit 0 bench pipe bulk --json --sizes 20016
    expect_good_rows 2
    expect_count 2 '"benchmark": "pipe".*"bytes": 20016,'
    expect_text "$out" '"benchmark": "bulk"'
    expect_exit 0 bench pipe bulk --json --sizes 1,63,100003
    expect_floorless pipe bulk
    expect_count 6 '"benchmark": "pipe".*"bytes": (1|63|100003),'
    expect_count 3 '"variant": "1 block".*"bytes": (1|63|100003),'
}

measures_more_than_a_packet_buffer_holds() {
    expect_exit 0 bench packet --json --sizes 268435457
    expect_floorless packet
    expect_exit 0 bench port-rate --json --sizes 16777217
    expect_good_rows 2
}

measures_as_processes() {
    expect_exit 0 bench "${usual[@]}" --json --procs --sizes 19 --proxy thread
    expect_good_rows 2
    expect_all_usual
    expect_every_line '"proxy": "thread"'
    expect_every_line '"started_as": "processes"'
}

takes_zero_bytes() {
    expect_exit 0 bench put get port-put --json --sizes 0
    expect_good_rows 2
    expect_exit 0 bench packet pipe bulk --json --sizes 0
    expect_floorless packet pipe bulk
}

pairs_any_number_of_ranks() {
    local ranks
    expect_exit 0 bench put --json --sizes 19 --ranks 1
    expect_good_rows 2
    expect_text "$err" 'needs a peer'
    for ranks in 4 3; do
        expect_exit 0 bench put packet port-put --json --sizes 19 --ranks $ranks
        expect_good_rows $ranks
    done
    expect_text "$err" 'the last one rests'
    expect_exit 0 bench gather --json --sizes 8 --ranks 3
    [[ $(<"$err") != *pairs* ]] || fail "it says that a collective works in pairs"
}

skips_memory_channels_between_nodes() {
    expect_exit 1 env CCOMM_RANKS_PER_NODE=1 "$program" --device "$device" signal --json
    expect_text "$err" 'skipped in signal.*cannot map'
    [[ ! -s $out ]] || fail "a skipped benchmark printed results"
    expect_exit 1 bench put --sizes 8,16 --nodes 2
    [[ $(grep -c 'skipped in put' "$err") == 1 ]] || fail "it gave the reason more than once"
    expect_exit 1 bench put reduce counter --sizes 8 --nodes 2 --procs --json
    expect_text "$err" 'put measured nothing'
    expect_count 1 '"variant": "one way, port".*"wrong": 0,'
    expect_count 1 '"benchmark": "reduce"'
}

reports_costs() {
    expect_exit 0 bench cost --json
    expect_count 1 "\"unit\": \"% of a core\", \"value\": $number,"
    [[ $device == gpu ]] || return 0
    expect_count 6 "\"unit\": \"registers\", \"value\": $positive,"
    expect_count 1 "\"unit\": \"MiB of GPU memory\", \"value\": $positive,"
}

measures_collectives() {
    # Each row creates an object, and on a CPU its scratch takes longer than its calls.
    [[ $device == gpu ]] || local -x CCOMM_COLL_SCRATCH=2M
    expect_exit 0 bench "${collectives[@]}" --ranks 3 --sizes 0,4099,4100 --json
    expect_floorless "${collectives[@]}"
    expect_count 9 '"bytes": 4099,'
    expect_count 9 '"bytes": 4100,'
    expect_exit 0 bench "${collectives[@]}" --ranks 3 --nodes 2 --sizes 0,4099,4112 --json
    expect_floorless "${collectives[@]}"
    expect_count 9 '"bytes": 4099,'
    expect_count 9 '"bytes": 4112,'
    expect_text "$out" '"variant": "hierarchical"'
    expect_refusal '--nodes' all-reduce --ranks 4 --nodes 3
}

expect_floors() {
    expect_every_line "\"floor_us\": $positive, \"ratio\": $positive, \"wrong\": 0,"
}

# Ranks that are a power of two have kernels of their own. Of 48 bytes, some rank gets no shard.
gives_each_collective_a_floor() {
    expect_exit 0 bench "${collectives[@]}" --ranks 4 --sizes 48 --types fp32,bf16 --json
    expect_floors
    expect_count 12 '"bytes": 48,'
    CCOMM_COLL_BLOCKS=2 expect_exit 0 bench "${collectives[@]}" --ranks 3 --sizes 1296 --json
    expect_floors
    expect_count 9 '"bytes": 1296,'
}

measures_in_each_condition() {
    expect_exit 0 bench all-reduce all-reduce-chain --sizes 64 --types ' BF16, fp32' \
        --replay-order on,off --json
    expect_floors
    local conditions compute
    for conditions in '' ', bf16' ', unordered' ', bf16, unordered'; do
        expect_count 1 "\"all-reduce\", \"variant\": \"packets$conditions\""
        for compute in plain dependent; do
            expect_count 2 "\"variant\": \"$compute compute, (plain|dependent) call$conditions\""
        done
    done
    expect_refusal '--types.*fp64.*bf16' all-reduce --types fp32,fp64
    expect_refusal '--replay-order' all-reduce --replay-order on,
    expect_refusal '--types would have no effect' all-gather --types bf16
    expect_refusal '--replay-order would have no effect' put --replay-order off
}

measures_the_fused_norm() {
    expect_exit 0 bench all-reduce-norm --sizes 16K --json
    expect_floors
    expect_count 2 '"variant": "hidden 4096(, fp8)?".*"unit": "tokens", "value": 2,'
    expect_count 2 '"variant": "hidden 8192(, fp8)?".*"unit": "tokens", "value": 1,'
    expect_exit 1 bench all-reduce-norm --sizes 1K
    expect_text "$err" 'multiple of 8K'
}

measures_moe() {
    expect_exit 0 bench moe --ranks 3 --sizes 28K --json
    expect_floors
    expect_count 4 '"variant": "(dispatch|both)(, ports)?".*"unit": "tokens", "value": 2,'
    expect_exit 1 bench moe --sizes 1K
    expect_text "$err" 'multiple of 14K'
}

reports_the_cost_of_a_mesh() {
    expect_exit 0 bench mesh --ranks 3 --json
    local kind channels
    for kind in memory port; do
        for channels in 32 320; do
            expect_count 3 "\"variant\": \"$kind x$channels\".*\"unit\": \"ms [a-z ]+\", \"value\": $positive,"
            expect_count 1 "\"variant\": \"$kind x$channels\".*\"unit\": \"MiB of pinned[a-z ]+\", \"value\": $positive,"
        done
    done
}

joins_mpirun() {
    expect_mpirun_to_succeed 2 "$program" --device "$device" put --sizes 19 --json
    expect_good_rows 2
    expect_count 1 '"started_as": "Open MPI"'
}

# start_like_torchrun ARGUMENT... sets $rank0 and $rank1 to the two processes.
start_like_torchrun() {
    local variables=(WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1
        "MASTER_PORT=$((20000 + RANDOM % 10000))" "TORCHELASTIC_RUN_ID=test-$$")
    env "${variables[@]}" RANK=0 LOCAL_RANK=0 "$program" --device cpu "$@" >"$out" 2>"$err" &
    rank0=$!
    env "${variables[@]}" RANK=1 LOCAL_RANK=1 "$program" --device cpu "$@" >"$work/rank1" &
    rank1=$!
}

joins_torchrun() {
    start_like_torchrun put --sizes 19 --json
    wait "$rank0" || fail "rank 0 failed"
    wait "$rank1" || fail "rank 1 failed"
    expect_good_rows 2
    expect_count 1 '"started_as": "torchrun"'
    [[ ! -s $work/rank1 ]] || fail "rank 1 printed results"
    expect_exit 2 env RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=20000 \
        "$program" --ranks 4
    expect_text "$err" 'torchrun started 2'
}

# kill_after_first_row VICTIM SURVIVOR
kill_after_first_row() {
    local status=0 since
    until [[ -s $out ]]; do
        kill -0 "$2" || fail "it ended before its first row"
        sleep 0.05
    done
    kill -KILL "$($1)"
    since=$SECONDS
    wait "$2" || status=$?
    [[ $status == 1 ]] || fail "it ended with $status, not 1"
    ((SECONDS - since < 10)) || fail "it took $((SECONDS - since)) s to end"
}

launched_rank() {
    echo "$rank1"
}

ends_when_a_launched_rank_dies() {
    start_like_torchrun put --sizes "$(seq -s, 64)" --json
    kill_after_first_row launched_rank "$rank0"
    expect_text "$err" 'rank 1'
}

own_rank() {
    cut -d' ' -f1 "/proc/$parent/task/$parent/children"
}

ends_when_its_own_rank_dies() {
    [[ -e /proc/$$/task/$$/children ]] || skip "this kernel does not list a process's children"
    "$program" --device cpu put --sizes "$(seq -s, 64)" --json --procs >"$out" 2>"$err" &
    parent=$!
    kill_after_first_row own_rank "$parent"
    expect_text "$err" 'rank'
}

# The rest run the program that has faulty_transfers.h.

expect_noticed() {
    expect_exit 1 env "FAULT=$1" "$program" --json --sizes 19 "${@:2}"
    expect_every_line '"wrong": [1-9]'
    expect_text "$err" 'bytes were wrong'
}

notices_a_missing_byte() {
    expect_exit 0 bench put --json --sizes 19
    expect_noticed short "${usual[@]}" pipe bulk
    expect_all_usual
    expect_noticed short put --procs
}

notices_a_byte_too_many() {
    expect_noticed long put get put-bandwidth packet port-put
}

notices_one_stale_round() {
    expect_noticed stale signal counter put get packet port-signal port-put
}

notices_a_wrong_collective() {
    local fault
    for fault in 'short calls' 'long calls'; do
        expect_noticed "$fault" all-reduce all-reduce-chain all-gather scatter --sizes 64
    done
    expect_noticed 'short calls' reduce --sizes 64 --types bf16
    expect_exit 1 env FAULT='one call lost' "$program" --json --sizes 19 all-reduce-chain
    expect_count 1 '"wrong": [1-9]'
}

notices_a_wrong_norm() {
    local fault
    for fault in 'weights off by a hundredth' 'no residual'; do
        expect_noticed "$fault" all-reduce-norm --sizes 8K
    done
}

notices_a_wrong_dispatch() {
    expect_noticed 'misplaced scales' moe --sizes 14K
}

notices_a_wrong_floor() {
    expect_noticed floor_packets all-reduce all-reduce-chain all-to-all-v --sizes 64
    expect_text "$err" 'floor of all-reduce gave wrong results with packets'
    expect_noticed floor_direct reduce broadcast all-to-all --sizes 64
}

"$test_name"
