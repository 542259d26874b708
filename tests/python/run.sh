#!/usr/bin/env bash
# run.sh PYTHON BUILD_FOLDER cpu|cuda [PYTEST_ARGUMENT...] tests the package that the build has
# assembled. PYTHON is `none` if it has not. One run serves all the files, since they share ranks.
set -euo pipefail
# shellcheck source=tests/support/script.sh
source "$(dirname "$0")/../support/script.sh"
python=$1 build=$2 device=$3

remedy="For the Python tests, which take several gigabytes, activate a virtual environment and run:
    pip install -r tests/python/requirements.txt && scripts/test -R python"
[[ $python != none ]] || skip "CCOMM_PYTHON is off, as it is without cffi. $remedy"
missing=$("$python" -c 'import importlib.util, sys
print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name)))' \
    cffi numpy pytest torch triton)
[[ -z $missing ]] || skip "$python lacks $missing. $remedy"

if [[ $device == cpu ]]; then
    export CUDA_VISIBLE_DEVICES=
else
    nvidia-smi -L >/dev/null 2>&1 || skip "there is no GPU"
fi
PYTHONPATH=$build/python${PYTHONPATH:+:$PYTHONPATH} "$python" -m pytest "$root/tests/python" \
    --device "$device" -p no:cacheprovider -ra --junit-xml "$build/tests/python/$device.xml" "${@:4}"
