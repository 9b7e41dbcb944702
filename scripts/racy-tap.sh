#!/usr/bin/env bash
# Builds Debian 6.1's tap module with the lockless "ring is full" test of Linux 4.15 put back.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

usage="usage: $0 [GUEST_OPTION...] [-- COMMAND...]

Without a command, prints the path of the module. With one, runs it in a 6.1 guest whose CPUs
run at once, with that path in DROPSLEUTH_RACY_TAP. The lab's tap-phantom-full loads it:

  $0 -- target/release/dropsleuth lab run tap-phantom-full --check"

scripts=$(dirname "$(realpath "$0")")

fail() {
    echo "racy-tap: $*" >&2
    exit 125
}

unpack() {
    apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$@"
    for package in *.deb; do dpkg-deb -x "$package" files; done
    rm ./*.deb
}

# Leaves tap.ko and its source, for the line numbers in its debug information.
build() {
    local headers=linux-headers-$1 version
    version=$(apt-cache show --no-all-versions "$headers" | sed -n 's/^Version: //p')
    unpack "$headers" "${headers%-amd64}-common" "linux-kbuild-6.1=$version" "linux-source-6.1=$version"
    # The archive is sorted, so this stops well before its end.
    tar -xf files/usr/src/linux-source-6.1.tar.xz --occurrence --strip-components 3 \
        linux-source-6.1/drivers/net/tap.c

    local early='if (__ptr_ring_full(\&q->ring)) {\n\t\tdrop_reason = SKB_DROP_REASON_FULL_RING;\n\t\tgoto drop;\n\t}'
    sed -i "/ tap_handle_frame(/,/^}/ s/^\tskb_push(/\t$early\n\n&/" tap.c
    [[ $(grep -c __ptr_ring_full tap.c) == 1 ]] || fail "tap.c has changed: found no place for the test"

    # The headers expect to be installed under /usr.
    sed -i "s|/usr/src/|$PWD/files/usr/src/|" "files/usr/src/$headers/Makefile"
    echo 'obj-m := tap.o' >Kbuild
    make -s -C "files/usr/src/$headers" M="$PWD" CONFIG_DEBUG_INFO_BTF_MODULES= modules
    find . -mindepth 1 -maxdepth 1 ! -name tap.ko ! -name tap.c -exec rm -r {} +
}

[[ ${1-} != -h && ${1-} != --help ]] || exec echo "$usage"
"$scripts/setup.sh" build guest >&2
kernel=$("$scripts/guest.sh" 6.1 --where)
release=${kernel##*/linux-image-}
built=${kernel%/*}/racy-tap-$release
{
    flock 9
    if [[ ! -e $built/done ]]; then
        echo "racy-tap: building in $built" >&2
        rm -rf "$built"
        mkdir "$built"
        (
            cd "$built"
            build "$release"
        ) >&2
        touch "$built/done"
    fi
} 9>"$built.lock"

(($#)) || exec echo "$built/tap.ko"
DROPSLEUTH_RACY_TAP=$built/tap.ko exec "$scripts/guest.sh" 6.1 --pin "$@"
