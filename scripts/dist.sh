#!/usr/bin/env bash
# Builds a static x86-64 binary, and packs it as a tarball and a .deb in target/dist.
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022

triple=x86_64-unknown-linux-gnu
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
dist=$target/dist
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# Their libraries are linked in.
system_packages=(libc6-dev libelf-dev zlib1g-dev)
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}

build() {
    local flags=(-C target-feature=+crt-static) sources
    cargo fetch --locked --target $triple
    # Panic messages would tell the builder's folders.
    for sources in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*; do
        flags+=("--remap-path-prefix=$sources=crates")
    done
    CARGO_ENCODED_RUSTFLAGS=$(IFS=$'\x1f' && echo "${flags[*]}") \
        cargo build --release --locked --target $triple --package dropsleuth
    rm -rf "$dist"
    install -D "$target/$triple/release/dropsleuth" "$dist/dropsleuth"
}

# Lays out under the given prefix what both packages hold.
lay_out() {
    local share=$1/share doc=$1/share/doc/dropsleuth
    install -D "$dist/dropsleuth" "$1/bin/dropsleuth"
    mkdir -p "$doc" "$share"/{man/man1,bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}
    "$dist/dropsleuth" manual --man "$share/man/man1"
    gzip -9n "$share"/man/man1/*
    "$dist/dropsleuth" completions bash >"$share/bash-completion/completions/dropsleuth"
    "$dist/dropsleuth" completions zsh >"$share/zsh/vendor-completions/_dropsleuth"
    "$dist/dropsleuth" completions fish >"$share/fish/vendor_completions.d/dropsleuth.fish"
    install -Dm644 -t "$1/lib/systemd/system" packaging/dropsleuth.service
    cp -r README.md docs packaging "$doc"
    rm -r "$doc/packaging/debian"
    cat packaging/debian/copyright LICENSE-MIT >"$doc/copyright"
    cp LICENSE-APACHE "$doc"
    scripts/notices.sh $triple "${system_packages[@]}" >"$doc/NOTICES"
    chmod -R u=rwX,go=rX "$1"
}

pack_tarball() {
    tar --sort name --owner 0 --group 0 --numeric-owner --mtime "@$SOURCE_DATE_EPOCH" \
        -C "$work" -czf "$dist/$name.tar.gz" "$name"
}

pack_deb() {
    local root=$work/deb maintainer="${DEBFULLNAME:-dropsleuth} <${DEBEMAIL:-root@localhost}>" sources
    mkdir -p "$root/DEBIAN"
    cp -r "$work/$name" "$root/usr"
    install -Dm644 -t "$root/etc/dropsleuth" packaging/agent.toml
    install -t "$root/DEBIAN" packaging/debian/{postinst,prerm,postrm}
    echo /etc/dropsleuth/agent.toml >"$root/DEBIAN/conffiles"
    (cd "$root" && find usr -type f | sort | xargs md5sum) >"$root/DEBIAN/md5sums"
    sources=$(dpkg-query -Wf '${source:Package} (= ${source:Version}), ' "${system_packages[@]}")
    cat packaging/debian/control - >"$root/DEBIAN/control" <<EOF
Version: $version
Maintainer: $maintainer
Installed-Size: $(du -sk "$root" | cut -f1)
Built-Using: ${sources%, }
EOF
    # xz, since older dpkg cannot read zstd.
    dpkg-deb --root-owner-group -Zxz --build "$root" "$dist/dropsleuth_${version}_amd64.deb" >/dev/null
}

if [[ $(uname -m) != x86_64 ]] || ! command -v dpkg-deb >/dev/null; then
    echo "dist: needs Debian or Ubuntu on x86-64; elsewhere, use 'make build'" >&2
    exit 2
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
name=dropsleuth-$version-x86_64-linux
build
lay_out "$work/$name"
pack_tarball
pack_deb
(cd "$dist" && sha256sum -- *.tar.gz *.deb >SHA256SUMS)
ls "$dist"/*
