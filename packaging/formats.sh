# shellcheck shell=bash disable=SC2154 # packaging/build sets the variables.
# One function for each format of packaging/build. Each function prints the path of its package.

build_deb() {
    local root=$work/deb file=$out/shmwarden_$version-${revision}_$architecture.deb
    local doc=$root/usr/share/doc/shmwarden
    stage_files "$root"
    # On Debian 11 and Ubuntu 20.04, /lib may be a separate folder from /usr/lib.
    mv "$root/usr/lib" "$root/lib"
    # Debian's zsh reads completions from a different folder.
    mv "$root/usr/share/zsh/site-functions" "$root/usr/share/zsh/vendor-completions"
    fill_template packaging/deb/copyright >"$doc/copyright"
    install -D -m644 packaging/deb/lintian-overrides "$root/usr/share/lintian/overrides/shmwarden"
    fill_template packaging/deb/changelog | gzip -9n >"$doc/changelog.Debian.gz"

    install -D -m755 -t "$root/DEBIAN" packaging/deb/{postinst,prerm,postrm}
    echo /etc/shmwarden/config.toml >"$root/DEBIAN/conffiles"
    (cd "$root" && find lib usr -type f -print0 | sort -z | xargs -0 md5sum) >"$root/DEBIAN/md5sums"
    {
        fill_template packaging/deb/control
        echo "Installed-Size: $(du -sk --apparent-size "$root" | cut -f1)"
    } >"$root/DEBIAN/control"
    # Debian 11's dpkg cannot unpack zstd, which newer Ubuntu would choose.
    dpkg-deb --root-owner-group -Z"${DEB_COMPRESSION:-xz}" --build "$root" "$file" >/dev/null
    echo "$file"
}

build_rpm() {
    stage_files "$work/rpm"
    fill_template packaging/rpm/shmwarden.spec >"$work/shmwarden.spec"
    rpmbuild -bb --quiet --target "$machine" --define "_topdir $work/rpmbuild" --define "_dbpath $work/rpmdb" \
        --define "staged $work/rpm" "$work/shmwarden.spec" >/dev/null
    cp "$work/rpmbuild/RPMS/$machine/"*.rpm "$out/"
    echo "$out/shmwarden-$version-$revision.$machine.rpm"
}

build_tarball() {
    local name=shmwarden-$version-linux-$machine
    local root=$work/$name
    stage_files "$root"
    mv "$root"/usr/* "$root/"
    rmdir "$root/usr"
    sed -Ei 's,/usr/(bin|share|share/doc)/shmwarden,/usr/local/\1/shmwarden,' \
        "$root"/lib/systemd/system/* "$root"/share/shmwarden/{systemd,slurm,prometheus,grafana/*}/* \
        "$root/share/shmwarden/install-message"
    install -m755 packaging/tarball/install "$root/"
    reproducible_tar -C "$work" "$name" | gzip -n >"$out/$name.tar.gz"
    echo "$out/$name.tar.gz"
}

# The wheel holds the same binary as the other packages, so nothing is compiled for it.
build_wheel() {
    local root=$work/wheel name=shmwarden-$version tag
    tag=py3-none-manylinux_$(printf '%s\n' "$glibc" "$oldest_glibc" | sort -V | tail -n 1 | tr . _)_$machine
    install -D -m755 "$work/shmwarden" "$root/$name.data/scripts/shmwarden"
    stage_manual "$root/$name.data/data/share"
    mkdir "$root/$name.dist-info"
    fill_template packaging/wheel/METADATA >"$root/$name.dist-info/METADATA"
    printf '%s\n' 'Wheel-Version: 1.0' 'Generator: shmwarden' 'Root-Is-Purelib: false' "Tag: $tag" >"$root/$name.dist-info/WHEEL"
    find . -maxdepth 1 -name 'LICENSE*' -exec install -m644 -t "$root/$name.dist-info" {} +
    packaging/wheel/pack.py "$root" "$out/$name-$tag.whl"
    echo "$out/$name-$tag.whl"
}

# Prints the paths of the libraries that the binary loads, within $library_root.
needed_libraries() {
    if [ -z "$library_root" ]; then
        ldd "$work/shmwarden"
    else
        "${emulator[@]}" -E LD_TRACE_LOADED_OBJECTS=1 "$work/shmwarden"
    fi | grep -o '/[^ ]*'
}

# Prints dpkg's record of the C library. Scanners do not know the cross-compiler's copy, so for that
# the record names the version of glibc that it was built from.
libc_record() {
    if [ -z "$library_root" ]; then
        dpkg-query --status libc6
    else
        printf '%s\n' 'Package: libc6' 'Status: install ok installed' "Architecture: $architecture" 'Source: glibc'
        dpkg-query --status "$libc_package" | sed -n 's/^Built-Using:.* glibc (= \([^)]*\)).*/Version: \1/p'
    fi
}

# The image holds the binary and this machine's C library for its architecture. `docker load`,
# `podman load`, `ctr images import` and `skopeo copy` all read its archive format.
build_image() {
    local root=$work/image-root parts=$work/image file=$out/shmwarden-$version-image-$architecture.tar
    local libraries library layer config
    install -D -m755 "$work/shmwarden" "$root/usr/bin/shmwarden"
    install -d "$parts" "$root"/{etc,run/shmwarden,var/lib/shmwarden}
    libraries=$(needed_libraries)
    for library in $libraries; do
        install -D -m755 "$library_root$library" "$root$library"
    done
    if libc_record >"$work/libc6" 2>/dev/null; then
        # Vulnerability scanners read these files.
        install -D -m644 "$work/libc6" "$root/var/lib/dpkg/status.d/libc6"
        install -m644 /etc/os-release "$root/etc/"
        install -D -m644 "/usr/share/doc/$libc_package/copyright" "$root/usr/share/doc/libc6/copyright"
    fi

    reproducible_tar -C "$root" . >"$parts/layer.tar"
    layer=$(sha256sum <"$parts/layer.tar" | cut -d' ' -f1)
    fill_template packaging/image.json | jq -c --arg layer "sha256:$layer" \
        '.rootfs.diff_ids = [$layer] | .created = (env.SOURCE_DATE_EPOCH | tonumber | todate)' >"$work/config"
    config=$(sha256sum <"$work/config" | cut -d' ' -f1).json
    mv "$work/config" "$parts/$config"
    jq -nc --arg config "$config" --arg tag "shmwarden:$version" \
        '[{Config: $config, RepoTags: [$tag], Layers: ["layer.tar"]}]' >"$parts/manifest.json"
    reproducible_tar -C "$parts" manifest.json "$config" layer.tar >"$file"
    echo "$file"
}

# The chart's rules and dashboards are symbolic links into the repository, so tar must follow links.
build_chart() {
    local file=$out/shmwarden-$version.tgz
    grep -qx "appVersion: $version" packaging/helm/shmwarden/Chart.yaml ||
        fail "packaging/helm/shmwarden/Chart.yaml does not have appVersion: $version"
    (cd packaging/helm && find -L shmwarden -type f | sort | reproducible_tar --dereference --files-from=-) |
        gzip -n >"$file"
    echo "$file"
}
