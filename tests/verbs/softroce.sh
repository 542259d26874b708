#!/usr/bin/env bash
# Runs everything that needs Soft-RoCE in one boot of the VM.
# usage: softroce.sh TEST_SOFTROCE TEST_CHANNELS TEST_COLLECTIVES [CCOMM_BENCH]
set -euo pipefail

vm=$(dirname "$0")/../../scripts/softroce-vm

if [[ $1 != --inside ]]; then
    if ! reason=$("$vm" --prepare 2>&1); then
        echo "skipped, because of $reason"
        exit 77
    fi
    SOFTROCE_VM_TIMEOUT=840 exec "$vm" bash "$0" --inside "$@"
fi
own_tests=$2 channel_suite=$3 collective_suite=$4 bench=${5-}

# A third device, whose port is down.
PATH=$PATH:/usr/sbin:/sbin
ip link add dead0 type veth peer name dead1
rdma link add rxe2 type rxe netdev dead0

# An emulated CPU that the host takes away must not look like a dead peer.
export CCOMM_SOCKET_INTERFACE=lo CCOMM_RANKS_PER_NODE=1 CCOMM_VERBS_ACK_TIMEOUT=16
unset CCOMM_VERBS_DEVICE
options=(--scale 2 --patience 30 --max-failures 3)
failed=0

"$own_tests" --procs "${options[@]}" || failed=1

# The link treats a peer in its own process as any other, so threads repeat only a few tests.
CCOMM_LINK=verbs "$channel_suite" --procs "${options[@]}" /port || failed=1
CCOMM_LINK=verbs "$channel_suite" "${options[@]}" {memory,own_,peer_}'*/port' || failed=1

CCOMM_LINK=verbs "$collective_suite" "${options[@]}" --scale 20 of_2_nodes_of_2 || failed=1

if [[ $bench ]]; then
    "$bench" port-put --device cpu --link verbs --sizes 19 || failed=1
fi
exit "$failed"
