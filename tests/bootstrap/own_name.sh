#!/bin/bash
# own_name.sh CCOMM_BENCH runs the tcp link between two network namespaces of its own. The first
# host lists a private NIC first, and its /etc/hosts gives 127.0.1.1 for its name, as Debian's does.
set -eu

if [ "$1" != inside ]; then
    if ! why=$(unshare -Urnm sh -c 'mount --bind /dev/null /etc/hosts &&
            ip link add name one type veth peer name two' 2>&1); then
        echo "skipped, because this user cannot make a network of its own: $why"
        exit 77
    fi
    exec unshare -Urnm bash "$0" inside "$@"
fi
rank=("$2" port-put --device cpu --sizes 70001 --json)

HOME=$(mktemp -d)
unshare -nm sleep 300 &
holder=$!
trap 'kill $holder; rm -r "$HOME"' EXIT
until [ "$(cat /proc/$holder/comm)" = sleep ]; do
    sleep 0.01
done

on_second() {
    nsenter --target "$holder" --net --mount --wd="$PWD" "$@"
}

echo "127.0.1.1 first" >"$HOME/first"
echo "192.0.2.1 first" >"$HOME/second"
mount --bind "$HOME/first" /etc/hosts
on_second mount --bind "$HOME/second" /etc/hosts

ip -batch - <<END
link add name private type veth peer name unused
link add name one type veth peer name two netns $holder
address add 198.51.100.1/24 dev private
address add 192.0.2.1/24 dev one
link set dev lo up
link set dev private up
link set dev unused up
link set dev one up
END
on_second ip -batch - <<END
address add 192.0.2.2/24 dev two
link set dev lo up
link set dev two up
END

unset CCOMM_SOCKET_INTERFACE CCOMM_TOKEN
export HOME WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=first MASTER_PORT=29500 CCOMM_SETUP_TIMEOUT=20s
on_second env RANK=1 "${rank[@]}" &
other=$!
rows=$(RANK=0 "${rank[@]}")
wait "$other"
echo "$rows"
grep -q '"link": "tcp".*"wrong": 0' <<<"$rows"
