"""Lists this machine's network interfaces."""

import ipaddress
import socket
from collections.abc import Iterator
from typing import NamedTuple

import psutil

_BITS_PER_MEGABIT = 1_000_000


class Interface(NamedTuple):
    name: str
    address: ipaddress.IPv4Interface | ipaddress.IPv6Interface
    bandwidth: int
    """The link speed in bits per second, or 0 if the driver does not report it."""

    def is_on_subnet(self, address: str) -> bool:
        try:
            return ipaddress.ip_address(address) in self.address.network
        except ValueError:
            return False


def with_address(address: str) -> Interface | None:
    """Return the interface that has this IP address. A host name or a NAT address has none."""
    return next((it for it in _working() if str(it.address.ip) == address), None)


def first_external() -> Interface | None:
    outward = (it for it in _working() if not (it.address.is_loopback or it.address.is_link_local))
    return next(outward, None)


def _working() -> Iterator[Interface]:
    links, addresses = psutil.net_if_stats(), psutil.net_if_addrs()
    for family in (socket.AF_INET, socket.AF_INET6):
        for name, link in links.items():
            for entry in addresses.get(name, ()) if link.isup else ():
                if entry.family == family and entry.netmask:
                    prefix = int(ipaddress.ip_address(entry.netmask)).bit_count()
                    address = ipaddress.ip_interface(f"{entry.address}/{prefix}")
                    yield Interface(name, address, link.speed * _BITS_PER_MEGABIT)
