#!/usr/bin/env bash
# Runs a command as root on one of Debian's stock kernels, in a QEMU guest without a network.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

usage="usage: $0 6.1|6.12 [--timeout SECONDS] [--share DIR] [--pin] [--qemu ARGS]...
           [--bare PROGRAM | --systemd] -- COMMAND...
       $0 6.1|6.12 --where

The guest sees this host's files and starts in this directory. What it writes is thrown away,
except in the --share directory. The exit status is the command's; 124 after the timeout
(600 s); 125 if the guest could not run it. --pin gives each of its CPUs a host CPU of its own,
which races need. With --bare it has no files but busybox and PROGRAM. With --systemd, its first
process is systemd. --qemu adds arguments for QEMU, split at blanks, such as emulated NICs.
--where only prints the directory that the kernel is cached in."

scripts=$(dirname "$(realpath "$0")")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/dropsleuth

fail() {
    echo "guest: $*" >&2
    exit 125
}

newest_package() {
    apt-cache pkgnames "linux-image-$1." | grep -E '^linux-image-[0-9.+deb-]+-amd64$' | sort -V | tail -n 1
}

# Leaves vmlinuz, modules/ and the initramfs's modules in boot/ in the given directory.
unpack_kernel() {
    local package=$1 into=$2 release=${1#linux-image-} base module
    mkdir -p "$into/boot"
    (cd "$into" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package")
    dpkg-deb -x "$into"/*.deb "$into/files"
    base=$into/files
    [[ -d $base/lib/modules ]] || base=$base/usr
    depmod -b "$base" "$release"
    modprobe -d "$base" -S "$release" --show-depends -a virtio_pci 9pnet_virtio 9p overlay |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
        xz -dcf "$module" >"$into/boot/$(basename "${module%.xz}")"
        basename "${module%.xz}" >>"$into/boot/order"
    done
    mv "$into/files/boot/vmlinuz-$release" "$into/vmlinuz"
    mv "$base/lib/modules/$release" "$into/modules"
    rm -r "$into/files" "$into"/*.deb
}

# Sets `kernel` to the cached directory of the series' newest kernel.
fetch_kernel() {
    local package
    package=$(newest_package "$1") ||
        fail "apt knows no Linux $1 image; this needs Debian 12's repositories and 'apt-get update'"
    kernel=$cache/$package
    mkdir -p "$cache"
    {
        flock 9
        if [[ ! -d $kernel ]]; then
            echo "guest: fetching $package into $cache" >&2
            rm -rf "$kernel.partial"
            unpack_kernel "$package" "$kernel.partial" >&2
            mv "$kernel.partial" "$kernel"
        fi
    } 9>"$kernel.lock"
}

make_initramfs() {
    local root=$job/initramfs name
    cp -r "$kernel/boot" "$root"
    cp "$(command -v busybox)" "$root/busybox"
    cp "$scripts/guest-init.sh" "$root/init"
    printf %s "$kernel/modules" >"$root/modules-path"
    printf %s "$share" >"$root/share-path"
    [[ -z $systemd ]] || touch "$root/systemd"
    [[ -z $bare ]] || install -D -t "$root/bare" "$bare"
    {
        for name in ${!DROPSLEUTH_@} ${!RUST_@}; do
            printf 'export %s=%q\n' "$name" "${!name}"
        done
        [[ -n $bare ]] || printf 'export PATH=%q HOME=%q\ncd %q || exit 125\n' "$PATH" "$HOME" "$PWD"
        printf 'export DROPSLEUTH_DISPOSABLE_HOST=1\nexec'
        printf ' %q' "$@"
    } >"$job/command"
    (cd "$root" && find . | cpio --quiet -o -H newc) >"$job/initramfs.cpio"
}

export_directory() {
    qemu+=(-virtfs "local,mount_tag=$1,path=${2//,/,,},security_model=none,multidevs=remap${3-}")
}

pin_cpus() {
    local allowed threads=() index tries
    mapfile -t allowed < <(taskset -pc $$ | sed 's/.*: //' | tr , '\n' | awk -F- '{ for (n = $1; n <= $NF; n++) print n }')
    ((${#allowed[@]} > 1)) || fail "--pin needs two CPUs"
    for ((tries = 0; tries < 300 && ${#threads[@]} < 2; tries++)); do
        sleep 0.1
        mapfile -t threads < <(grep -ls '^CPU ' "/proc/$(cat "$job/pid" 2>/dev/null)"/task/*/comm | cut -d/ -f5)
    done
    for index in "${!threads[@]}"; do
        taskset -pc "${allowed[index - 2]}" "${threads[index]}" >/dev/null
    done
}

series=${1-} timeout=600 share='' pin='' bare='' systemd='' more_qemu=()
[[ $series =~ ^[0-9]+\.[0-9]+$ ]] || fail "$usage"
shift
if [[ $* == --where ]]; then
    fetch_kernel "$series"
    exec echo "$kernel"
fi
while (($# > 1)) && [[ $1 != -- ]]; do
    case $1 in
    --pin) pin=1 && shift && continue ;;
    --systemd) systemd=1 && shift && continue ;;
    --qemu) read -ra words <<<"${2//$'\n'/ }" && more_qemu+=("${words[@]}") ;;
    --timeout) timeout=$2 ;;
    --share) share=$(realpath -e "$2") || fail "--share needs a directory" ;;
    --bare) bare=$(realpath -e "$2") || fail "--bare needs a program" ;;
    *) fail "$usage" ;;
    esac
    shift 2
done
[[ ${1-} == -- && $# -gt 1 && (-z $bare || -z $systemd) ]] || fail "$usage"
shift

[[ $(uname -m) == x86_64 ]] || fail "the guest runs this host's programs, so it needs an x86-64 host"
"$scripts/setup.sh" guest >&2
! ldd "$(command -v busybox)" >/dev/null 2>&1 || fail "needs a static busybox (package busybox-static)"
fetch_kernel "$series"

job=$(mktemp -d) guest=
trap '[[ -z $guest ]] || kill "$guest" 2>/dev/null || true; rm -rf "$job"' EXIT
make_initramfs "$@"
touch "$job"/{stdout,stderr,console}

# Without rdrand, a fresh guest has no entropy and getrandom() blocks.
qemu=(qemu-system-x86_64 -accel "tcg,thread=multi" -cpu "qemu64,+rdrand" -smp 2 -m 1536 -nic none
    -nodefaults -no-reboot -display none -serial "file:$job/console" -kernel "$kernel/vmlinuz" -initrd "$job/initramfs.cpio"
    -append "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off cryptomgr.notests" "${more_qemu[@]}")
[[ -z $pin ]] || qemu+=(-name "guest,debug-threads=on" -pidfile "$job/pid")
export_directory root / ,readonly=on
export_directory job "$job"
[[ -z $share ]] || export_directory share "$share"

timeout --kill-after 5 "$timeout" "${qemu[@]}" </dev/null &
guest=$!
[[ -z $pin ]] || pin_cpus
tail -c +1 -f -s 0.1 --pid "$guest" "$job/stdout" &
tail -c +1 -f -s 0.1 --pid "$guest" "$job/stderr" >&2 &
ended=0
wait "$guest" || ended=$?
guest=
wait

[[ ! -s $job/status ]] || exit "$(<"$job/status")"
tail -n 30 "$job/console" >&2
((ended == 124)) || fail "the guest stopped before the command ended"
echo "guest: stopped after $timeout s" >&2
exit 124
