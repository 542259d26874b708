#!/bin/bash
# two_hosts.sh PROGRAM 4|6 [cut] runs two ranks in network namespaces of its own, joined by a veth
# pair. They share a hostname and a kernel, and must still find that they are on different nodes.
# The program is ccomm-bench, or with `cut` one that takes a command which parts the two.
set -eu

if [ "$1" != inside ]; then
    if ! why=$(unshare -Urn ip link add name one type veth peer name two 2>&1); then
        echo "skipped, because this user cannot make a network of its own: $why"
        exit 77
    fi
    exec unshare -Urn bash "$0" inside "$@"
fi
program=$2

if [ "$3" = 4 ]; then
    first=192.0.2.1 second=192.0.2.2 prefix=24 flags=()
elif [ -e /proc/net/if_inet6 ]; then
    first=2001:db8::1 second=2001:db8::2 prefix=64 flags=(nodad)
else
    echo "skipped, because this kernel has no IPv6"
    exit 77
fi

# The ranks make their token file here.
HOME=$(mktemp -d)
export HOME
unshare -n sleep 300 &
holder=$!
trap 'kill $holder; rm -r "$HOME"' EXIT
while [ "$(readlink /proc/$holder/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do
    sleep 0.01
done

on_second() {
    nsenter --target "$holder" --net "$@"
}

ip link add name one type veth peer name two netns "$holder"
ip address add "$first/$prefix" dev one "${flags[@]}"
ip link set dev lo up
ip link set dev one up
on_second ip address add "$second/$prefix" dev two "${flags[@]}"
on_second ip link set dev lo up
on_second ip link set dev two up

unset CCOMM_SOCKET_INTERFACE
export WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=$first MASTER_PORT=29500
if [ "${4-}" = cut ]; then
    on_second env RANK=1 "$program" \
        timeout 60 sh -c 'until ip link show dev two | grep -q NO-CARRIER; do sleep 0.05; done' &
    other=$!
    RANK=0 "$program" ip link set dev one down
    wait "$other"
    exit
fi

rank=("$program" port-put --device cpu --sizes 70001 --json)
on_second env RANK=1 "${rank[@]}" &
other=$!
rows=$(RANK=0 "${rank[@]}")
wait "$other"
echo "$rows"
grep -q '"link": "tcp".*"wrong": 0' <<<"$rows"
