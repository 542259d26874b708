# shellcheck shell=bash
# What the scripts share. Progress goes to standard error, so that a program's output stays clean.

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
# shellcheck disable=SC2034 # For the tools that Debian has no package of.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/ccomm

say() {
    echo "${0##*/}: $*" >&2
}

has_command() {
    command -v "$1" >/dev/null
}

has_header() {
    echo "#include <$1>" | "${CC:-cc}" -E -x c - >/dev/null 2>&1
}

# The places in which cmake/Compilers.cmake looks.
has_nvcc() {
    has_command nvcc || [[ -x ${CUDA_HOME:-}/bin/nvcc || -x ${CUDA_PATH:-}/bin/nvcc ||
        -x /usr/local/cuda/bin/nvcc ]]
}

# install_packages PACKAGE... fails if this user cannot.
install_packages() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
    has_command apt-get || return 1
    if (($(id -u) != 0)); then
        has_command sudo || return 1
        # Without a terminal nobody could answer a request for a password.
        sudo -n true 2>/dev/null || [[ -t 0 ]] || return 1
        apt=(sudo "${apt[@]}")
    fi
    say "installing $*"
    # One broken source fails the update, and the others may still have all that is needed.
    "${apt[@]}" update >&2 || true
    "${apt[@]}" install -y --no-install-recommends "$@" >&2
}

# missing_packages PACKAGE=COMMAND|PACKAGE=HEADER.h... prints those whose file is not there.
missing_packages() {
    local pair
    for pair; do
        if [[ $pair == *.h ]]; then
            has_header "${pair#*=}" || echo "${pair%%=*}"
        else
            has_command "${pair#*=}" || echo "${pair%%=*}"
        fi
    done
}

# provide PACKAGE=FILE... installs what is missing, or names it and fails.
provide() {
    local missing
    mapfile -t missing < <(missing_packages "$@")
    if ((${#missing[@]} > 0)) && ! install_packages "${missing[@]}"; then
        say "cannot install what is missing. As root, run: apt-get install ${missing[*]}"
        return 1
    fi
}

# provide_for_build [PACKAGE=FILE...] provides the tools of every build, and these.
provide_for_build() {
    local needs=("gcc=${CC:-cc}" libc6-dev=stdio.h make=make cmake=cmake "$@")
    if has_nvcc; then
        needs+=("g++=g++")
    elif nvidia-smi -L >/dev/null 2>&1; then
        say "this machine has a GPU but no nvcc, so ranks will run on the CPU." \
            "Install the CUDA toolkit, or set CUDA_HOME."
    fi
    provide "${needs[@]}"
    provide libibverbs-dev=infiniband/verbs.h || say "going on without RDMA"
}

# build FOLDER [CMAKE_OPTION...] keeps the options that the folder already has.
build() {
    local folder=$root/$1
    shift
    cmake -S "$root" -B "$folder" "$@" >&2
    cmake --build "$folder" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" >&2
}
