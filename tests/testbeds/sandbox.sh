#!/bin/bash
# sandbox.sh CMD...: run CMD as if on a machine of its own, with loopback only. Needs root.
#
# Every process, bridge, firewall rule, mount and cgroup that CMD makes is gone when it ends, and so
# is its scratch folder, $SANDBOX. Start dockerd and kubelet only in here: outside they would change
# the machine's firewall and kernel settings.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

hierarchies() { awk '$3 ~ /^cgroup2?$/ { print $2, $3, $4 }' /proc/mounts; }

# A frozen process, as in a paused container, cannot die.
thaw() { find "$@" -name freezer.state -exec sh -c 'echo THAWED >"$0"' {} \; 2>/dev/null || true; }

furnish() {
    ip link set lo up
    hostname sandbox

    # Mounted again, /sys shows our own interfaces, and each hierarchy starts at our own cgroup.
    local mounted folder type options setting
    mounted=$(hierarchies)
    umount -R /sys
    mount -t sysfs sysfs /sys
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    while read -r folder type options; do
        mkdir -p "$folder"
        mount -t "$type" -o "$options" "$type" "$folder"
    done <<<"$mounted"

    # The daemons write to fixed places in these folders, and to settings of the whole kernel.
    mount -t tmpfs -o mode=755 tmpfs /run
    for folder in /etc /opt /var/lib /var/log /usr/libexec; do
        local layer=$SANDBOX/overlay$folder
        mkdir -p "$layer"/{upper,work}
        mount -t overlay -o "lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/work" overlay "$folder"
    done
    for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
        cat "/proc/sys/$setting" >"/run/sysctl.${setting##*/}"
        mount --bind "/run/sysctl.${setting##*/}" "/proc/sys/$setting"
    done
    rm -f /etc/resolv.conf /etc/hosts
    echo 'nameserver 127.0.0.1' >/etc/resolv.conf
    echo '127.0.0.1 localhost sandbox' >/etc/hosts
}

# One in each hierarchy, below the caller's own, so that the caller's limits still hold.
make_cgroups() {
    local folder type options controller own limit
    while read -r folder type options; do
        [ "$type" = cgroup ] && controller=${options##*,} || controller=
        own=$folder$(awk -F: -v wanted="$controller" '$2 ~ "(^|,)" wanted "$" { print $3 }' /proc/self/cgroup)
        mkdir "$own/sandbox-$$"
        cgroups+=("$own/sandbox-$$")
        if [ "$controller" = cpuset ]; then
            for limit in cpus mems; do cat "$own/cpuset.$limit" >"$own/sandbox-$$/cpuset.$limit"; done
        fi
    done < <(hierarchies)
}

clear_away() {
    for cgroup in "${cgroups[@]}"; do thaw "$cgroup"; done
    for running in $(jobs -p); do kill -KILL "$running" 2>/dev/null || true; done
    wait 2>/dev/null
    for cgroup in "${cgroups[@]}"; do
        for _ in $(seq 100); do
            find "$cgroup" -depth -type d -delete 2>/dev/null && continue 2
            sleep 0.1
        done
        echo "left behind: $cgroup" >&2
    done
    rm -rf --one-file-system "$SANDBOX"
}

if [ "${1:-}" = --inside ]; then
    shift
    furnish
    trap 'thaw /sys/fs/cgroup' EXIT
    "$@"
    exit  # Not `exec`: process 1 has to reap orphans.
fi

SANDBOX=$(mktemp -d)
export SANDBOX
cgroups=()
trap clear_away EXIT
trap 'exit 143' INT TERM
make_cgroups
(
    for cgroup in "${cgroups[@]}"; do echo $BASHPID >"$cgroup/cgroup.procs"; done
    # Bash has what it starts in the background ignore Ctrl-C.
    exec env --default-signal=INT,QUIT setpriv --pdeathsig KILL \
        unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc \
        bash "$0" --inside "$@"
) <&0 &
wait $!
