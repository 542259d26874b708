#!/usr/bin/env bash
# routes.sh ROUTE BUILD_FOLDER VERSION gets ccomm as a user would, and builds and runs outside/.
# CC names the C compiler. CUDACXX names nvcc and CUDAARCHS its target, if there is one.
set -euo pipefail
# shellcheck source=tests/support/script.sh
source "$(dirname "$0")/../support/script.sh"
route=$1 build=$2 version=$3
outside=$root/tests/install/outside
unset LD_LIBRARY_PATH
# Running the CUDA program shows that it loads. A GPU is left to the tests that hold its lock.
export CUDA_VISIBLE_DEVICES=

run_programs() {
    local program said
    for program in shared static ${CUDACXX:+cuda}; do
        said=$("$1/$program")
        echo "$program: $said"
        [[ $said == "ccomm $version delivered 42" ]] || fail "that is not what it should say"
    done
    if readelf -d "$1/static" | grep libccomm; then fail "the static program is not"; fi
    "$1/nccl" | grep -x "NCCL's API delivered 42" || fail "libccomm_nccl does not serve"
}

check_nccl_name() {
    local name
    name=$(find "$1" -name libnccl.so.2)
    [[ $name == */ccomm-nccl/libnccl.so.2 && $(readelf -d "$name") == *"[libnccl.so.2]"* ]] ||
        fail "ccomm-nccl/libnccl.so.2 should be the one such name, and have NCCL's soname"
}

run_bench() {
    "$1/bin/ccomm-bench" signal --device cpu --json | grep '"wrong": 0'
}

# through_cmake CMAKE_OPTION...
through_cmake() {
    cmake -S "$outside" -B cmake -DWITH_CUDA="${CUDACXX:+ON}" "$@"
    cmake --build cmake
    run_programs cmake
}

through_find_package() {
    through_cmake -DCMAKE_PREFIX_PATH="$1"
    grep "^ccomm_DIR:PATH=$1/" cmake/CMakeCache.txt || fail "it found another ccomm"
    check_nccl_name "$1"
}

# shellcheck disable=SC2046 # pkg-config prints several words.
through_pkg_config() {
    needs pkg-config
    PKG_CONFIG_LIBDIR=$(dirname "$(find "$1" -name ccomm.pc)")
    export PKG_CONFIG_LIBDIR PKG_CONFIG_PATH=
    pkg-config --exact-version="$version" ccomm
    local libraries
    libraries=$(pkg-config --variable=libdir ccomm)
    mkdir plain
    "$CC" "$outside/program.c" -o plain/shared $(pkg-config --cflags --libs ccomm_collectives) \
        -Wl,-rpath,"$libraries"
    "$CC" "$outside/program.c" -o plain/static -static \
        $(pkg-config --static --cflags --libs ccomm_collectives)
    "$CC" "$outside/nccl_program.c" -o plain/nccl $(pkg-config --libs ccomm_nccl) \
        -Wl,-rpath,"$libraries"
    if pkg-config --print-requires ccomm_nccl | grep .; then fail "libccomm_nccl stands alone"; fi
    check_nccl_name "$1"
    if [[ $CUDACXX ]]; then
        "$CUDACXX" -x cu "$outside/program.c" -o plain/cuda -arch="sm_$CUDAARCHS" \
            $(pkg-config --cflags --libs ccomm_collectives) -Xlinker -rpath="$libraries"
    fi
    run_programs plain
}

# Then moves the tree, which must depend on neither its first place nor the build.
install_at() {
    cmake --install "$build" --prefix "$PWD/first" >/dev/null
    mv first "$1"
    if grep -rIlF -e "$root/" -e "$build/" -e "$PWD/first" "$1"; then
        fail "these name a folder that a user does not have"
    fi
}

pack() {
    cpack --config "$build/CPackConfig.cmake" -G "$1" -B "$PWD"
}

route_find_package() {
    install_at "$PWD/with space"
    through_find_package "$PWD/with space"
    run_bench "$PWD/with space"
}

route_pkg_config() {
    install_at prefix
    through_pkg_config "$PWD/prefix"
}

route_tarball() {
    pack TGZ
    mkdir prefix
    tar -xzf "ccomm-$version"-linux-*.tar.gz -C prefix --strip-components=1
    through_find_package "$PWD/prefix"
    run_bench prefix
}

# Unpacked and not installed, so that the machine stays as it was.
route_deb() {
    needs dpkg-shlibdeps file apt-get
    pack DEB
    local package=("$PWD/ccomm_${version}"_*.deb)
    apt-get install --simulate --no-install-recommends "${package[0]}" | grep '^Inst ccomm '
    dpkg-deb --field "${package[0]}" Depends | grep libc6
    dpkg-deb --raw-extract "${package[0]}" system
    grep -r ldconfig system/DEBIAN
    through_pkg_config "$PWD/system/usr"
    run_bench system/usr
}

# From a repository of the working tree, so that it tests what is not committed yet.
route_fetch_content() {
    needs git
    git -C "$root" ls-files --error-unmatch CMakeLists.txt >/dev/null || skip "this is no checkout"
    git init --quiet --bare --initial-branch=main ccomm.git
    local git=(git -C "$root" --git-dir="$PWD/ccomm.git" --work-tree="$root")
    git -C "$root" ls-files -z --cached --others --exclude-standard |
        "${git[@]}" update-index --add --remove -z --stdin
    "${git[@]}" -c user.name=test -c user.email=test@localhost -c commit.gpgSign=false \
        commit --quiet --no-verify --message=test
    through_cmake -DREPOSITORY="file://$PWD/ccomm.git" -DCMAKE_BUILD_TYPE=Release \
        -DCCOMM_WERROR=ON -DCCOMM_CUDA="${CUDACXX:+ON}"
    cmake --install cmake --prefix unwanted
    [[ ! -e unwanted ]] || fail "ccomm added itself to what the project installs"
}

"route_$route"
