#!/bin/bash
# Fetch what the tests of container images need besides skopeo, umoci and bubblewrap. For Debian, as
# root. It is safe to repeat.
#
# Nothing is installed: Debian's docker-registry would start a server, and the nodes must lack ffmpeg.
set -euo pipefail
target=${XDG_CACHE_HOME:-$HOME/.cache}/volery-testbeds/images-1
[ ! -d "$target" ] || exit 0
mkdir -p "$(dirname "$target")"
work=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{debs/partial,root,done}
cd "$work"

apt-get -qq -o DPkg::Lock::Timeout=300 update
apt-get -qq -o APT::Sandbox::User=root download docker-registry busybox-static
apt-get -qq install --download-only --no-install-recommends -o Debug::NoLocking=1 \
    -o APT::Sandbox::User=root -o Dir::State::status=/dev/null -o Dir::Cache="$work/debs" \
    -o Dir::Cache::archives="$work/debs" ffmpeg >/dev/null
for deb in *.deb debs/*.deb; do dpkg-deb --extract "$deb" root; done
cp root/usr/bin/docker-registry "$(find root/bin root/usr/bin -name busybox -print -quit)" done

# A layer with ffmpeg and the libraries that it loads, all in /lib.
mkdir -p layer/{lib,usr/bin}
cp root/usr/bin/ffmpeg layer/usr/bin
places=$(find "$work"/root/{lib,usr/lib} -name 'lib*.so*' -printf '%h\n' | sort -u | paste -sd:)
loader=$(find "$work/root" -type f -name 'ld-linux*' -print -quit)
"$loader" --library-path "$places" --list root/usr/bin/ffmpeg |
    awk '$2 == "=>" && $1 !~ /^\// { print $3 }' | xargs cp -L -t layer/lib
cp "$loader" layer/lib
ln -s lib layer/lib64
tar -C layer --owner=0 --group=0 -c . | gzip -1 >done/ffmpeg.tar.gz
mv -T done "$target"
