#!/bin/bash
# Install and fetch all that with-docker.sh needs, which has no network. For Debian 12, as root, with
# nats-server, micromamba and npm. It is safe to repeat, and to run twice at once.
#
# No registry is asked for an image. The two that Volery builds on have stand-ins, made of Debian's
# packages. That for NATS holds the nats-server on the PATH, or $VOLERY_NATS_SERVER.
set -euo pipefail
shopt -s inherit_errexit
. "$(dirname "$0")/docker-cache.sh"

# unpack FOLDER PACKAGE...: the files of these packages and of all they depend on. Nothing is
# configured, which is what takes debootstrap its time.
unpack() {
    local root=$1 && shift
    mkdir -p "$root"/debs/partial "$root"/{etc,usr/local/bin}
    mkdir -m 1777 "$root/tmp"
    apt-get -qq install --download-only --no-install-recommends -o Debug::NoLocking=1 \
        -o APT::Sandbox::User=root -o Dir::State::status=/dev/null -o Dir::Cache="$root/debs" \
        -o Dir::Cache::archives="$root/debs" "$@" >/dev/null
    for deb in "$root"/debs/*.deb; do dpkg-deb --extract "$deb" "$root"; done
    rm -rf "$root"/debs "$root"/usr/share/{doc,info,locale,man}
    echo root:x:0:0::/root:/bin/sh >"$root/etc/passwd"
    echo root:x:0: >"$root/etc/group"
}

# Like python:3.11-slim, it has pip and no bytecode. It also has what the Dockerfile would install.
make_python_root() {
    unpack "$1" python3 python3-pip bash coreutils dash findutils grep hostname libstdc++6 sed util-linux \
        bubblewrap skopeo umoci
    rm "$1"/usr/lib/python3*/EXTERNALLY-MANAGED
    ln -s /usr/bin/python3 "$1/usr/local/bin/python"
}

# Like the Alpine image, it has the server and BusyBox.
make_nats_root() {
    unpack "$1" busybox
    chroot "$1" /bin/busybox --install -s /bin
    cp "$nats_server" "$1/usr/local/bin/nats-server"
}

make_wheels() {
    for file in "${wheel_lists[@]}"; do
        python3 -m pip download --quiet --quiet --dest "$1" --only-binary :all: --python-version 3.11 -r "$file"
    done
}

make_node_client() {
    cp "$repository/examples/node/package.json" "$1"
    npm install --prefix "$1" --silent --no-audit --no-fund --ignore-scripts
}

# Debian 12 has only the retired Compose 1. Compose 5 leaves BuildKit to buildx, which Debian lacks,
# and conda-forge's does not know its own version.
make_clients() {
    micromamba create --quiet --yes --prefix "$1/conda" --channel conda-forge \
        docker-compose=2.40 kubernetes-helm=4 >/dev/null
    cp "$1"/conda/bin/{docker-compose,helm} "$1"
    rm -rf "$1/conda"
}

# provide NAME: run make_NAME, unless the folder $NAME is there. Only a whole one gets that name.
provide() {
    local folder=${!1}
    [ ! -d "$folder" ] || return 0
    rm -rf "$folder.partial"
    mkdir "$folder.partial"
    "make_$1" "$folder.partial"
    mv "$folder.partial" "$folder"
}

from_debian() {
    type dockerd ip &>/dev/null || "$repository/scripts/install-package" docker.io iproute2
    [ -d "$python_root" ] && [ -d "$nats_root" ] || apt-get -qq update
    provide python_root
    provide nats_root
}

for program in micromamba npm; do find_program $program >/dev/null; done
mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9
makers=()
from_debian & makers+=($!)
for name in wheels node_client clients; do provide $name & makers+=($!); done
for maker in "${makers[@]}"; do wait "$maker"; done
