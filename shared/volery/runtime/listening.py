"""Parses an ADDRESS:PORT from the command line, and opens a listening socket there."""

import os
import socket
from typing import NamedTuple, Self

from volery.errors import VoleryError


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, flag: str) -> Self:
        """Parse ADDRESS:PORT, where an empty address is loopback. Errors name the `flag`."""
        host, _, port = text.strip().rpartition(":")
        if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) <= 65_535):
            raise VoleryError("invalid", f"{flag}: {text!r} is not like 127.0.0.1:4780")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    @property
    def url(self) -> str:
        """The URL at which a browser on this machine reaches the address."""
        is_any = self.host in ("0.0.0.0", "::")
        return f"http://{self._replace(host='127.0.0.1') if is_any else self}/"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DASHBOARD = Address("127.0.0.1", 4780)


def listen(address: Address, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, dualstack_ipv6=address.host == "::")
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise VoleryError("conflict", f"{flag}: cannot listen on {address}: {cause}") from None
