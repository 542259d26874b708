#!/bin/bash
# ccomm-info as its users see it.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/checks.sh"

unset CUDA_MODULE_LOADING CUDA_DEVICE_MAX_CONNECTIONS
failed_pairs='[.pairs[] | select(.failure) | "\(.rank)-\(.peer)"]'

# With the fake driver, a rank that finds no GPU must fail the test and not skip it.
[[ $device != fake* ]] || device=auto

info() {
    "$program" --device "$device" "$@"
}

# warning ID prints a filter that gives the problem and the remedy of each such warning.
warning() {
    echo "([.warnings[] | select(.id == \"$1\") | .problem + \" \" + .remedy] | join(\" \"))"
}

# launch STATUS SIZE ARGUMENT... starts processes as torchrun would. Rank r also gets the variables
# in ${only[r]}. Rank 0 must end with STATUS, and its output goes to $out.
only=()
launch() {
    local wanted=$1 size=$2 rank variables
    variables=("WORLD_SIZE=$size" MASTER_ADDR=127.0.0.1 "MASTER_PORT=$((20000 + RANDOM % 10000))"
        "TORCHELASTIC_RUN_ID=test-$$")
    for ((rank = size - 1; rank >= 0; rank--)); do
        local own command
        read -ra own <<<"${only[rank]:-}"
        command=(env "${variables[@]}" "${own[@]}" "RANK=$rank" "LOCAL_RANK=$rank" "$program"
            --device "$device" "${@:3}")
        if ((rank > 0)); then "${command[@]}" >"$work/rank$rank" 2>&1 & fi
    done
    expect_exit "$wanted" "${command[@]}"
    wait
}

checks_its_own_ranks() {
    expect_exit 0 info --check --ranks 3
    expect_text "$out" '0-1 0-2 1-2 +yes +dma +ok$'
    expect_text "$out" 'passed the check: 3 of 3'
    CCOMM_RANKS_PER_NODE=2 expect_exit 0 info --check --ranks 3 --json
    expect_json '.format == 1 and .launcher == null and (.devices | map(.node)) == [0, 0, 1]'
    expect_json '(.pairs | map([.link, .peer_access, .check])) ==
        [["dma", true, "ok"], ["tcp", false, "ok"], ["tcp", false, "ok"]]'
    expect_json '.pairs[1].reason | test("different nodes; passed over verbs: .")'
}

checks_a_launchers_ranks() {
    only[1]=CCOMM_RING_DEPTH=64
    CCOMM_LINK=tcp launch 0 2 --check --json
    expect_json '.launcher == "torchrun" and .pairs[0].link == "tcp" and .pairs[0].check == "ok"'
    expect_json '.pairs[0].reason | test("CCOMM_LINK forces")'
    expect_json '[.settings[] | select(.rank == 1) | .name + "=" + .value] == ["CCOMM_RING_DEPTH=64"]'
    [[ ! -s $work/rank1 ]] || fail "rank 1 printed: $(<"$work/rank1")"
}

checks_under_mpirun() {
    expect_mpirun_to_succeed 3 "$program" --device "$device" --check
    expect_text "$out" '3 ranks \(Open MPI\)'
    expect_count 1 'passed the check: 3 of 3'
}

names_a_pair_with_no_link() {
    only=([1]=CCOMM_LINK=tcp [3]=CCOMM_LINK=dma)
    launch 1 4 --check
    expect_text "$out" '^Pairs that failed, 1 of 6: 1-3$'
    expect_text "$out" 'FAILED: .*no link carries'
}

lists_every_setting() {
    local sources name
    sources=$(dirname "$0")/../../src
    CCOMM_TIMEOUT=5s CCOMM_TOKEN=swordfish expect_exit 0 info --json
    expect_json '.settings[] | select(.name == "CCOMM_TIMEOUT") | .value == "5s" and .set'
    expect_json '.settings[] | select(.name == "CCOMM_RING_DEPTH") | .value == "512" and (.set | not)'
    expect_count 0 swordfish
    grep -rhoE '[({]"CCOMM_[A-Z_]+"[,)]' "$sources" | tr -d '({",)' | sort -u >"$work/names"
    expect_text "$work/names" CCOMM_COLL_BLOCKS
    while read -r name; do
        grep -q "\"$name\"" "$out" || fail "add $name to other_settings in tools/info/environment.c"
    done <"$work/names"
}

warns_with_remedies() {
    CCOMM_TIMEOUT=5 expect_exit 0 info --json
    expect_json '[.warnings[] | select(.id != "low_memlock")] == []'
    ulimit -l 64
    CCOMM_TIMOUT=5 ccomm_link=tcp CCOM_LOG=info CCOMM_FROBNICATE=1 CUDA_MODULE_LOADING=LAZY \
        CCOMM_TRACE=1 CCOMM_SOCKET_IFNAME=lo CUDA_DEVICE_MAX_CONNECTIONS=1 expect_exit 0 info --json
    local wanted
    for wanted in 'CCOMM_TIMOUT .*CCOMM_TIMEOUT' 'ccomm_link .*CCOMM_LINK' 'CCOM_LOG .*CCOMM_LOG' \
        'CCOMM_FROBNICATE .*unset it' 'CCOMM_TRACE is [^,]*,[^,]* CCOMM_TRACE_DIR' \
        'CCOMM_SOCKET_IFNAME .*CCOMM_SOCKET_INTERFACE'; do
        expect_json "$(warning unknown_variable) | test(\"$wanted\")"
    done
    expect_json "$(warning lazy_loading) | test(\"CUDA_MODULE_LOADING=EAGER\")"
    expect_json "$(warning few_work_queues) | test(\"single work queue.*CONNECTIONS=32\")"
    expect_json "$(warning low_memlock) | test(\"64 KiB.*ulimit -l unlimited\")"
}

names_each_mistake() {
    expect_exit 2 info --frobnicate
    expect_exit 2 info check
    expect_text "$err" '"check" is not an option'
    expect_exit 2 info --ranks 0
    expect_exit 2 info --device tpu
    expect_exit 2 info --check --ranks 1
    CCOMM_TIMEOUT=soon expect_exit 1 info --check
    expect_text "$out" '^The check failed'
    expect_count 0 passed
    expect_exit 1 env CUDA_VISIBLE_DEVICES= "$program" --device gpu
    expect_text "$out" 'no usable GPU'
    CCOMM_TIMEOUT=soon expect_exit 1 info --json
    expect_json '(.errors | length) == 1 and (.errors[0].message | test("CCOMM_TIMEOUT.*soon"))'
    expect_json '.settings | length > 20'
    CCOMM_COLL_SCRATCH=lots expect_exit 1 info
    expect_text "$out" 'CCOMM_COLL_SCRATCH is "lots"'
    CCOMM_TRACE_DIR=/dev/null/traces expect_exit 1 info --json
    expect_json '(.errors | length) == 1'
    expect_exit 1 env RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 CCOMM_ADDRESS="127.0.0.1:$((20000 + RANDOM % 10000))" \
        CCOMM_SETUP_TIMEOUT=100ms "$program" --device cpu --check --json
    expect_json '.errors[0].message | test("rank 1")'
}

warns_of_a_shared_gpu() {
    FAKE_CUDA_GPUS=1 launch 0 2 --json
    need_jq
    local share
    share=$(jq '.devices[0].pci == .devices[1].pci' "$out")
    [[ $share == true ]] || skip "there are several GPUs"
    [[ -z ${CUDA_MPS_PIPE_DIRECTORY:-} && ! -e /tmp/nvidia-mps ]] || skip "MPS may be running"
    expect_json "$(warning shared_gpu) | test(\"without MPS.*nvidia-cuda-mps-control\")"
    expect_json "$(warning lazy_loading) != \"\""
    FAKE_CUDA_GPUS=1 CUDA_MODULE_LOADING=EAGER expect_exit 0 info --json
    expect_json "$(warning shared_gpu) + $(warning lazy_loading) == \"\""
}

# These need the fake driver.

shows_gpus_and_peer_access() {
    FAKE_CUDA_GPUS=3 expect_exit 0 info --json
    expect_json '(.devices | map(.gpu)) == [0, 1, 2] and (.pairs | map(.peer_access)) == [true, true, true]'
    expect_json '.devices[0].note | test("offers dma-buf and peermem")'
    FAKE_CUDA_LOSE_PEER_WRITES=1 expect_exit 0 info --json
    expect_json '.pairs[0] | .link == "tcp" and (.reason | test("a test write vanished"))'
    expect_json "$(warning no_peer_access) != \"\""
    FAKE_CUDA_GPUS=1 FAKE_CUDA_MPS=1 launch 0 2 --json
    expect_json "$(warning shared_gpu) == \"\""
}

# This needs the fake driver, and the fake libibverbs.

shows_nics_and_gpudirect() {
    expect_exit 0 info --json
    expect_json '.nics[1] == {rank: 0, device: "fake1", port: 1, type: "InfiniBand",
        gbit_per_s: 100, gid_index: 0, gid: "fe80::2", problem: null}'
    expect_json '.devices[1] | .gpudirect and (.nic | startswith("fake1 port 1 GID 0"))'
    expect_json '.pairs[0].link == "verbs"'
    CCOMM_VERBS_DEVICE=fake1 FAKE_CUDA_NO_DMABUF=1 FAKE_CUDA_NO_VMM=1 expect_exit 0 info --json
    expect_json '.nics[0].problem == "fake0 is not listed" and .devices[0].gpudirect == false'
    expect_json "$(warning no_gpudirect) | test(\"open kernel modules\")"
    # The fake joins no two processes.
    launch 0 2 --json
    expect_json ".pairs[0].link == \"tcp\" and $(warning no_rdma) != \"\""
}

# These run the program that has faulty_info.c.

names_the_pairs_with_wrong_data() {
    only=([1]='FAULT=short-put FAULT_PEER=3' [2]='FAULT=long-get FAULT_PEER=0')
    launch 1 4 --check --json
    expect_json "$failed_pairs == [\"0-2\", \"1-3\"]"
    expect_json '.pairs[1].failure | test("memory channel: a get .* rank 0 to rank 2 left 1 wrong")'
    expect_json '.pairs[4].failure | test("port channel: a put .* rank 1 to rank 3 left 1 wrong")'
}

names_a_pair_that_is_stuck() {
    only[2]='FAULT=no-signal FAULT_PEER=1'
    CCOMM_TIMEOUT=1s launch 1 3 --check --json
    expect_json "$failed_pairs == [\"1-2\"] and (.pairs[2].failure | test(\"waited\"))"
}

names_the_pairs_of_a_dead_rank() {
    only[1]='FAULT=death FAULT_PEER=2'
    launch 1 3 --check --json
    expect_json "$failed_pairs == [\"0-1\", \"1-2\"] and .pairs[1].check == \"ok\""
    expect_json '.errors[0].message | test("no report from rank 1")'
    only=('FAULT=death FAULT_PEER=2')
    launch 137 3 --check
    expect_text "$work/rank2" '^Pairs that failed, 1 of 2: 0-2$'
}

"$test_name"
