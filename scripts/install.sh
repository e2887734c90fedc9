# shellcheck shell=bash
# Finds or installs the programs that the scripts and .ci/run require. Sourcing it puts .venv and .tools on PATH.
# It is compatible with bash 3.2, which macOS ships.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=$root/.tools
export PATH=$root/.venv/bin:$tools/uv/bin:$PATH:$tools/conda/bin:$tools/debian/usr/bin

# The package that provides each program. Of comma-separated names, the first that exists is used.
packages='
program         debian               conda-forge     homebrew
redis-server    redis-server         redis-server    redis
openssl         openssl              openssl         openssl
curl            curl                 curl            curl
g++             g++                  gxx             -
clang-19        clang-19             clang-19        -
chromium        chromium             -               -
weed            -                    seaweedfs       seaweedfs
docker-compose  -                    docker-compose  docker-compose
kustomize       kustomize            kustomize       kustomize
promtool        promtool,prometheus  -               prometheus
shellcheck      shellcheck           shellcheck      shellcheck
'

log() { echo "hitmill: $*" >&2; }
die() { log "$@"; exit 1; }
has_program() { command -v "$1" >/dev/null; }

# get_package_name PROGRAM SOURCE
get_package_name() {
    awk -v program="$1" -v source="$2" '
        $1 == "program" { for (i = 2; i <= NF; i++) if ($i == source) column = i }
        $1 == program && $column != "-" { print $column }' <<<"$packages"
}

# install_uv: installs uv into .tools unless a working one is on PATH. Python 3.14 requires uv 0.9 or later.
install_uv() {
    local python
    if is_uv_usable; then return; fi
    log "installing uv into $tools/uv"
    for python in python3 python /usr/bin/python3; do
        # Inside the checkout a pyenv shim follows .python-version, and fails if that version is not installed.
        if (cd / && "$python" -m pip --version >/dev/null 2>&1 && "$python" -m pip install -qq --upgrade \
            --disable-pip-version-check --only-binary :all: --target "$tools/uv" uv >&2); then
            hash -r
            if is_uv_usable; then return; fi
        fi
    done
    install_from_conda uv >&2 || install_from_homebrew uv >&2 || {
        apt_install python3-pip && /usr/bin/python3 -m pip install --quiet --upgrade --target "$tools/uv" uv >&2
    } || true
    is_uv_usable || die "could not install uv. Put uv 0.9 or later on PATH: https://docs.astral.sh/uv/"
}

is_uv_usable() {
    local pattern='^uv (0\.9|0\.[1-9][0-9]|[1-9])'
    [[ $(cd "$root" && uv --version 2>/dev/null) =~ $pattern ]]
}

# install_programs PROGRAM...: installs those that are not on PATH. On failure, prints their package names.
install_programs() {
    local sources="debian conda-forge homebrew" source program package status=0
    # Debian comes last without root, because sudo may prompt for a password.
    [[ $(id -u) == 0 ]] || sources="conda-forge homebrew debian"
    for source in $sources; do
        for program; do
            if ! has_program "$program" && package=$(get_package_name "$program" "$source") && [[ $package ]]; then
                "install_from_${source%-forge}" "$package" >&2 || true
            fi
        done
    done
    for program; do
        has_program "$program" && continue
        status=1
        log "could not install $program. Put it on PATH; it is in"
        for source in debian conda-forge homebrew; do
            package=$(get_package_name "$program" "$source")
            [[ -z $package ]] || echo "    $source's ${package//,/ or }" >&2
        done
    done
    return $status
}

install_from_conda() {
    local conda action=create
    conda=$(command -v micromamba mamba conda | head -n 1)
    [[ $conda ]] || return 1
    [[ ! -d $tools/conda/conda-meta ]] || action=install
    log "installing $1 from conda-forge into $tools/conda"
    "$conda" $action --quiet --yes --prefix "$tools/conda" --override-channels --channel conda-forge "$1"
}

install_from_homebrew() {
    has_program brew && log "installing $1 with Homebrew" && brew install --quiet "$1"
}

install_from_debian() {
    local package
    apt_update || return 1
    for package in ${1//,/ }; do
        LC_ALL=C apt-cache policy "$package" | grep 'Candidate: [0-9]' >/dev/null || continue
        # Installing this package would start a server, and only promtool is required.
        if [[ $package == prometheus ]]; then apt_unpack "$package"; else apt_install "$package"; fi
        return
    done
    return 1
}

apt_install() {
    apt_update || return 1
    log "installing $1 with apt-get"
    apt_get install --no-install-recommends "$1"
}

apt_unpack() {
    log "unpacking Debian's $1 into $tools/debian"
    mkdir -p "$tools/debian"
    (cd "$tools/debian" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$1" &&
        dpkg-deb --extract "$1"_*.deb . && rm "$1"_*.deb)
}

# Runs once, so that a failed sudo does not prompt again. One broken repository leaves the others usable.
apt_update() {
    if [[ -z ${apt_usable:-} ]]; then
        apt_usable=false
        if has_program apt-get && run_as_root true; then
            apt_usable=true
            apt_get update || true
        fi
    fi
    $apt_usable
}

apt_get() {
    run_as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq --yes -o DPkg::Lock::Timeout=120 "$@" >/dev/null
}

run_as_root() {
    if [[ $(id -u) == 0 ]]; then
        "$@"
    else
        has_program sudo && sudo --prompt "hitmill: to install packages with apt-get, sudo needs %p's password: " "$@"
    fi
}
