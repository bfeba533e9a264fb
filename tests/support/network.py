"""Puts a proxy on every link of a cluster, those between its servers included."""

import itertools
import shlex

from tests.support.proxy import Bottleneck, Proxy
from volery.transport.home import SERVICE_CREDENTIAL, Credential
from volery_services.bus.plan import Plan
from volery_services.bus.program import find_program


class Network:
    def __init__(self, cluster):
        self._cluster = cluster
        self._ports = [port for _, port in Plan.read(cluster.home).addresses]
        self.servers = [f"bus-{number}" for number in range(1, len(self._ports) + 1)]
        self._links: dict[tuple[str, str], Proxy] = {}
        self._cuts: list[set[tuple[str, str]]] = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for proxy in self._links.values():
            proxy.__exit__()

    def url_for(self, name):
        """Bus addresses that belong to this one process."""
        links = zip(self.servers, self._ports, strict=True)
        return ",".join(self._link(name, server, port).url for server, port in links)

    def start_bus(self):
        for number, name in enumerate(self.servers, start=1):
            env = {"VOLERY_NATS_SERVER": str(self._write_launcher(name))}
            self._cluster.start(name, "serve", "bus", "--server", number, env=env)
        for name in self.servers:
            self._cluster[name].wait_for_log("bus is listening")

    def cut(self, name, peers=None):
        """Cut `name` off from these servers, or all. Returns what to pass to `heal`."""
        peers = peers or self.servers
        ends = {*itertools.product([name], peers), *itertools.product(peers, [name])}
        self._cuts.append(cut := ends & self._links.keys())
        for link in cut:
            self._links[link].cut()
        return cut

    def heal(self, cut):
        self._cuts.remove(cut)
        for link in cut.difference(*self._cuts):
            self._links[link].heal()

    def slow(self, names, bits_per_s, round_trip_s=0.0, queue_s=1.0):
        """Put all links of these processes behind one bottleneck. Returns it, for `speed_up`."""
        names = [names] if isinstance(names, str) else names
        bottleneck = Bottleneck(bits_per_s, round_trip_s, queue_s)
        for (name, _), proxy in self._links.items():
            if name in names:
                proxy.bottleneck = bottleneck
        return bottleneck

    def speed_up(self, bottleneck):
        for proxy in self._links.values():
            if proxy.bottleneck is bottleneck:
                proxy.bottleneck = None

    def _link(self, name, server, port):
        proxy = self._links[name, server] = Proxy(port)
        return proxy

    def _write_launcher(self, name):
        """A nats-server whose flags override the routes in its configuration."""
        count = len(self.servers)
        service = Credential.read(self._cluster.home / SERVICE_CREDENTIAL)
        login = f"nats-route://{service.user}:{service.password}@"
        routes = [
            self._link(name, peer, port + count).url.replace("nats://", login)
            for peer, port in zip(self.servers, self._ports, strict=True)
            if peer != name
        ]
        # Servers also dial the addresses that they hear of, so each names a closed port of ours.
        closed = f"127.0.0.1:{self._ports[0] + 2 * count}"
        flags = shlex.join(["--routes", ",".join(routes), "--cluster_advertise", closed])
        path = self._cluster.folder / f"{name}.sh"
        path.write_text(f'#!/bin/sh\nexec {shlex.quote(find_program())} "$@" {flags}\n')
        path.chmod(0o700)
        return path
