#!/bin/bash
# sandbox.sh with-racks.sh CMD...: run CMD beside two racks that are 5 ms apart each way.
#
# The hosts are the network namespaces a1-a3 (10.77.0.11-13) and b1-b3 (10.77.0.21-23), plugged
# into the bridges rack-a and rack-b by v-a1 and so on. CMD itself is 10.77.0.1, in rack a.
set -euo pipefail

declare -A hosts=([a1]=11 [a2]=12 [a3]=13 [b1]=21 [b2]=22 [b3]=23)

for rack in a b; do
    ip link add "rack-$rack" up type bridge
    ip tuntap add "up-$rack" mode tap
    ip link set "up-$rack" master "rack-$rack" up
done
ip address add 10.77.0.1/24 dev rack-a

for host in "${!hosts[@]}"; do
    ip netns add "$host"
    ip link add "v-$host" type veth peer name eth0 netns "$host"
    ip link set "v-$host" master "rack-${host:0:1}" up
    ip -n "$host" address add "10.77.0.${hosts[$host]}/24" dev eth0
    ip -n "$host" link set eth0 up
    ip -n "$host" link set lo up
done

# Not every kernel has netem, so the delay is a process between the two uplinks.
vde_switch --daemon --hub --tap up-a --sock /run/vde </dev/null &>/dev/null
sleep infinity | wirefilter -v /run/vde:tap://up-b -d 5 &>/dev/null &

for _ in $(seq 300); do
    [ "$(bridge link | grep -c 'state forwarding')" = 8 ] && exec "$@"
    sleep 0.1
done
echo "the racks did not come up" >&2
exit 1
