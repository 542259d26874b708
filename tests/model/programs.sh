#!/bin/bash
# programs.sh CCOMM-BENCH CCOMM-INFO checks that both label what is modelled.
set -eu
bench=$1 info=$2
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
cd "$folder"

# expect STATUS PATTERN COMMAND... leaves the command's standard output in the file `out`.
expect() {
    local status=0
    "${@:3}" >out 2>err || status=$?
    if [[ $status != "$1" ]] || ! grep -Eq -- "$2" out err; then
        echo "wanted status $1 and '$2', but got $status from: ${*:3}"
        cat out err
        exit 1
    fi
}

gather=("$bench" all-gather --device cpu --sizes 1M --nodes 2)
expect 0 '"model": null.*"link_bytes": null' "${gather[@]}" --json
mv out real.json

export CCOMM_NETWORK_MODEL='10us, 100Gb/s'
# Each rank sends its part to the other, with a little for signals.
expect 0 '"link": "modelled", "model": "10 us, 12.5 GB/s, gpu".*"link_bytes": 1\.0[4-9][0-9]*e\+06' \
    "${gather[@]}" --json
mv out modelled.json
sed 's/10 us/20 us/' modelled.json >slower.json
expect 0 '1 within noise' "$bench" --compare modelled.json --with modelled.json
expect 2 'no row is in both' "$bench" --compare real.json --with modelled.json
expect 2 'no row is in both' "$bench" --compare slower.json --with modelled.json

expect 0 '^all-gather .*\(modelled; busiest link [0-9]+ B' \
    "$bench" all-gather --device cpu --sizes 1K --nodes 2
expect 2 'give --nodes' "$bench" all-gather --device cpu --sizes 1K
expect 2 'forced link' "${gather[@]}" --link tcp
expect 2 'unset CCOMM_NETWORK_MODEL' "$bench" tune --device cpu --nodes 2 --output tuning.txt

expect 0 '"link": "modelled", "check": "ok".*10 us, 12.5 GB/s' \
    env CCOMM_RANKS_PER_NODE=1 "$info" --device cpu --ranks 2 --check --json
