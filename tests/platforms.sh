#!/bin/sh
# Runs the core tests under Windows' Python (in Wine) and on aarch64 (in QEMU), on x86-64 Debian.
#
#     sh tests/platforms.sh [windows | aarch64 [pytest's arguments]]
#
# It needs micromamba and pip, and as root installs Wine and QEMU if they are missing. The two
# Pythons go to a temporary folder, or to $PLATFORMS, where they are kept for the next time.
set -euf
cd "$(dirname "$0")/.."
if [ $# -eq 0 ]; then
  sh tests/platforms.sh windows
  exec sh tests/platforms.sh aarch64
fi
platform=$1
shift
[ $# -gt 0 ] || set -- $(grep -v '^#' tests/core.txt)
home=${PLATFORMS:-$(mktemp -d)}
prefix=$home/$platform
export WINEPREFIX="$home/wine" WINEDEBUG=-all
# Microsoft's own C runtime comes with Python, and is to be used in place of Wine's.
export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=;ucrtbase=n,b"
export OPENBLAS_NUM_THREADS=1
unset PYTHONPATH

clean_up() {
  [ "$platform" != windows ] || wineserver --kill 2>/dev/null || true
  [ -n "${PLATFORMS:-}" ] || rm -rf "$home"
}
trap clean_up EXIT

# Arguments: a program, and Debian's packages that have it.
need() {
  command -v "$1" >/dev/null && return
  shift
  timeout 300 apt-get update -qq
  DEBIAN_FRONTEND=noninteractive timeout 600 apt-get install -qq -y --no-install-recommends "$@"
}

# Arguments: conda's name for the platform, and the packages beside Python.
create() {
  rm -rf "$prefix"
  timeout 600 micromamba create -q -y -p "$prefix" -c conda-forge python=3.12 --platform "$@"
}

# Arguments: pip's options for the platform. The versions are fixed, since emulators are brittle.
install() {
  timeout 600 python3 -m pip install --quiet --no-compile --only-binary :all: \
    --python-version 3.12 "$@" numpy==2.4.6 scipy==1.17.1 llvmlite==0.50.0 pytest==9.2.0 \
    array-api-compat multipledispatch tqdm colorama
}

set -- -m pytest --quiet -p no:cacheprovider -m "not gpu" "$@"
case $platform in
windows)
  need wine wine wine64
  if [ ! -f "$prefix/ready" ]; then
    create win-64
    install --platform win_amd64 --target "$prefix/Lib/site-packages"
    rm "$prefix/DLLs/_wmi.pyd" # it crashes Wine 8
    timeout 300 wine winecfg -v win10 </dev/null
    touch "$prefix/ready"
  fi
  # Under Wine, Python's standard streams have to be pipes.
  { timeout 900 wine "$prefix/python.exe" "$@" </dev/null 2>&1 && : >"$home/passed.$$"; } | cat
  rm "$home/passed.$$" 2>/dev/null
  ;;
aarch64)
  need qemu-aarch64 qemu-user
  if [ ! -f "$prefix/ready" ]; then
    create linux-aarch64 sysroot_linux-aarch64=2.28 libstdcxx
    install --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
      --platform manylinux2014_aarch64 --target "$prefix/lib/python3.12/site-packages"
    touch "$prefix/ready"
  fi
  timeout 900 qemu-aarch64 -cpu neoverse-n1 -L "$prefix/aarch64-conda-linux-gnu/sysroot" \
    -E LD_LIBRARY_PATH="$prefix/lib" "$prefix/bin/python3.12" "$@"
  ;;
*)
  echo "there is no platform $platform: use windows or aarch64" >&2
  exit 2
  ;;
esac
