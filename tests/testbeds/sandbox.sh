#!/bin/bash
# sandbox.sh CMD...: run CMD in network, mount and PID namespaces of its own, with loopback only.
# Every process, bridge and firewall rule that it makes is gone when it ends. Needs root.
set -euo pipefail

if [ "${1:-}" != --inside ]; then
    exec unshare --net --mount --pid --fork --kill-child --mount-proc bash "$0" --inside "$@"
fi
shift
ip link set lo up
mount -t tmpfs -o mode=755 tmpfs /run  # Where `ip netns` keeps its names.
"$@"
exit  # Not `exec`: process 1 has to reap orphans.
