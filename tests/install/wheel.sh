#!/usr/bin/env bash
# wheel.sh TEST PYTHON VERSION gets the Python package as a user would. It downloads small packages.
# CMAKE_ARGS has the options of the main build, so that ccache has the wheel's objects already.
set -euo pipefail
# shellcheck source=tests/support/script.sh
source "$(dirname "$0")/../support/script.sh"
test_name=$1 python=$2 version=$3
unset LD_LIBRARY_PATH PYTHONPATH
export CUDA_VISIBLE_DEVICES=

"$python" -c 'import auditwheel, build, cffi, pip, scikit_build_core' 2>/dev/null ||
    skip "it needs CCOMM_PYTHON, and the packages of tests/python/requirements.txt"
PATH=$(dirname "$python"):$PATH

# From the sdist, which shows that it is whole.
build_wheel() {
    local build=("$python" -m build --no-isolation --skip-dependency-check --outdir "$work/built")
    "${build[@]}" --sdist "$root"
    tar -xzf "built/ccomm-$version.tar.gz"
    CCACHE_BASEDIR=$work/ccomm-$version "${build[@]}" --wheel -Cbuild-dir=build "ccomm-$version"
    "$python" -m auditwheel repair --wheel-dir . "built/ccomm-$version"-py3-none-linux_*.whl
    rm -r built "ccomm-$version"
}

check_files() {
    [[ ! -e $package.libs ]] || fail "the wheel needs libraries that not every Linux has"
    diff -r "$root/include" "$package/include"
    diff -r -x __pycache__ -x _bindings.py -x bin -x include -x lib "$root/python/ccomm" "$package"
    local binaries
    binaries=$(cd "$package" && find . -type f -exec file {} + | grep ': *ELF' | sort)
    echo "$binaries"
    diff <(cut -d : -f 1 <<<"$binaries") <(printf './%s\n' bin/ccomm-{bench,info} \
        lib/{ccomm-nccl/libnccl.so.2,libccomm{,_collectives}.so.0,libccomm_flat.so} | sort)
    if grep -v ', stripped' <<<"$binaries"; then fail "these are not stripped"; fi
    if grep -rIlF -e "$root/" -e "$work/ccomm-$version" "$package"; then
        fail "these name a folder that a user does not have"
    fi
    if [[ $CUDACXX ]]; then
        [[ $(readelf -S "$package/lib/libccomm_collectives.so.0") == *.nv_fatbin* ]] ||
            fail "the collectives have no kernels"
        ls "$package"/lib/ccomm_flat.{ptx,ll}
    fi
}

# With nothing but the environment on PATH, so with no compiler.
use_commands() {
    local alone=(env -u CUDA_HOME -u CUDA_PATH "PATH=$work/env/bin")
    "${alone[@]}" python "$root/tests/install/outside/program.py" "$version"
    "${alone[@]}" ccomm-info | grep -F "$version"
    "${alone[@]}" ccomm-bench put --device cpu --sizes 1K --procs --json >results.json
    grep '"wrong": 0' results.json
    "${alone[@]}" ccomm-plot results.json -o plot.svg 2>said && fail "it drew without Matplotlib"
    grep 'ccomm-plot: it needs Matplotlib' said

    "$CC" "$root/tests/install/outside/nccl_program.c" -o nccl "$package/lib/ccomm-nccl/libnccl.so.2"
    "${alone[@]}" python -m ccomm.run ./nccl | grep -x "NCCL's API delivered 42"
}

# shellcheck disable=SC2046 # pkg-config prints several words.
use_from_c() {
    needs pkg-config
    cmake -S "$root/tests/install/outside" -B cmake -DSHARED_ONLY=ON -DCMAKE_PREFIX_PATH="$package"
    cmake --build cmake
    cmake/shared | grep -x "ccomm $version delivered 42"
    "$CC" "$root/tests/install/outside/program.c" -o plain -Wl,-rpath,"$package/lib" \
        $(PKG_CONFIG_LIBDIR=$package/lib/pkgconfig pkg-config --cflags --libs ccomm_collectives)
    ./plain | grep -x "ccomm $version delivered 42"
}

works_outside_the_checkout() {
    needs file patchelf
    build_wheel
    "$python" -m venv --without-pip env
    "$python" -m pip --python env/bin/python install --quiet --no-compile \
        "ccomm-$version"-py3-none-manylinux_*.whl
    package=$(realpath env/lib/python*/site-packages/ccomm)
    check_files
    use_commands
    use_from_c
}

# refuses MENTION PIP_OPTION... A compiler that is OFF stands for one that was not found.
refuses() {
    if CMAKE_ARGS='' "$python" -m pip wheel --verbose --no-deps \
        -Ccmake.define.CMAKE_CUDA_COMPILER=OFF "${@:2}" "$root" >said 2>&1; then
        fail "it built a wheel"
    fi
    grep "$1" said || fail "it failed for another reason than \"$1\": $(<said)"
}

takes_nvcc_from_pip_and_lacks_nothing_silently() {
    refuses 'nvcc was not found, so the package' --no-build-isolation

    mkdir infiniband
    touch infiniband/verbs.h
    refuses 'headers of rdma-core were not found' "-Ccmake.define.CMAKE_C_FLAGS=-I$work"
    grep 'Check for working CUDA compiler: .*/nvidia/cu13/bin/nvcc' said ||
        fail "it did not take pip's nvcc: $(<said)"
}

"$test_name"
