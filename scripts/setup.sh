# shellcheck shell=bash
# Sourced by the other scripts: installs what a build needs, if it is missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck disable=SC2034 # for the scripts that source this
target=${CARGO_TARGET_DIR:-$root/target}

have() { command -v "$1" >/dev/null; }

fail() {
    echo "error: $*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif have sudo; then
        sudo "$@"
    else
        fail "run this as root, then try again: $*"
    fi
}

# need PROGRAM APT_PACKAGES DNF_PACKAGES
need() {
    local packages
    PATH=$PATH:/usr/sbin:/sbin have "$1" && return
    echo "Installing $1" >&2
    if have apt-get; then
        read -ra packages <<<"$2"
        # One broken third-party source need not stop the installation.
        as_root apt-get -qq update >&2 || true
        as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${packages[@]}" >&2
    elif have dnf; then
        read -ra packages <<<"$3"
        as_root dnf -qy install "${packages[@]}" >&2
    else
        fail "$1 is missing; install it with your package manager, then try again"
    fi
}

rust_is_at_least() {
    local found
    found=$(rustc --version 2>/dev/null) && have cargo || return 1
    found=${found#rustc }
    printf '%s\n' "$1" "${found%% *}" | sort --check=quiet --version-sort
}

# Changes neither the default toolchain of an existing rustup nor any shell profile.
need_rust() {
    local wanted
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml")
    rust_is_at_least "$wanted" && return
    export PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    rust_is_at_least "$wanted" && return
    if ! have rustup; then
        need curl "curl ca-certificates" curl
        echo "Installing Rust $wanted with rustup" >&2
        curl --proto '=https' --fail --silent --show-error https://sh.rustup.rs |
            sh -s -- -y --no-modify-path --profile minimal --default-toolchain "$wanted" >&2
    fi
    export RUSTUP_TOOLCHAIN=$wanted
    rustup toolchain list | grep "^$wanted-" >/dev/null || rustup toolchain install --profile minimal "$wanted" >&2
}

need_build_tools() {
    [[ $(uname -s) == Linux ]] || fail "hostel runs on Linux only"
    need cc "gcc libc6-dev ca-certificates" gcc
    need_rust
}

# need_from_npm PACKAGE@VERSION...: they go to $target/node_modules.
need_from_npm() {
    need npm npm npm
    npm install --silent --no-audit --no-fund --no-package-lock --save-exact --prefix "$target" "$@" >&2
}

need_vm_tools() {
    need qemu-system-x86_64 qemu-system-x86 qemu-system-x86
    need qemu-img qemu-utils qemu-img
    need dnsmasq dnsmasq-base dnsmasq
    need mmdebstrap "mmdebstrap debian-archive-keyring e2fsprogs" mmdebstrap
}

# Naming the whole workspace selects the same features as the tests do, so the two share their dependencies' builds.
build_hostel() {
    cargo build --manifest-path "$root/Cargo.toml" --locked --workspace --bin hostel --bin hostel-node "$@"
}
