"""The choices of `volery init`, as `bus.json` stores them: the servers' addresses and security."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from volery.errors import VoleryError
from volery.runtime.listening import Address
from volery.transport.home import is_loopback, write_private
from volery.wire import Message

DEFAULT_PORT = 4747
"""This differs from NATS's 4222, where a distribution may run a nats-server of its own."""

EVERY_ADDRESS = ("0.0.0.0", "::")
PLAN_FILE = "bus.json"
ISSUED_FILE = "tls/server.pem"

_FIXED_AT_START = ("advertise", "port", "servers", "listen", "monitor", "store_key", "uses_tls")
_DNS_NAME = re.compile(r"(?=.{1,253}$)[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)


def _host(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip("[]")))
    except ValueError:
        if _DNS_NAME.fullmatch(text):
            return text.lower()
    raise ValueError("expected a host name or an IP address, with no port")


def _one_host(text: str) -> str:
    if (host := _host(text)) in EVERY_ADDRESS:
        raise ValueError(f"nobody can connect to {host}; name the machine")
    return host


def _host_and_port(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise ValueError("expected ADDRESS:PORT")
    return str(Address(_host(host), int(port)))


Host = Annotated[str, AfterValidator(_one_host)]
File = Annotated[Path, AfterValidator(Path.absolute)]


class Plan(Message):
    """The contents of `bus.json`. Each field has the name of a flag of `volery init`."""

    format: Literal[1] = 1
    advertise: tuple[Host, ...] = ("127.0.0.1",)
    """The hosts that clients connect to: one per server, or one for all, on consecutive ports."""
    port: Annotated[int, Field(ge=1, le=65530)] = DEFAULT_PORT
    servers: Literal[1, 3] = 1
    listen: Annotated[str, AfterValidator(_host)] | None = None
    alias: tuple[Host, ...] = ()
    cert: File | None = None
    key: File | None = None
    ca: File | None = None
    shared_agent: bool = True
    monitor: Annotated[str, AfterValidator(_host_and_port)] | None = None
    store_key: File | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if len(self.advertise) != 1 and len(set(self.advertise)) != self.servers:
            raise ValueError("advertise: give one host, or three different ones for three servers")
        if bool(self.cert) != bool(self.key) or (self.ca and not self.cert):
            raise ValueError("cert: a supplied certificate needs both --cert and --key")
        if self.monitor and self.servers > len(self.advertise):
            raise ValueError("monitor: three servers on one host cannot share its port")
        return self

    @property
    def addresses(self) -> list[Address]:
        """Return the address at which clients reach each server."""
        if len(self.advertise) == self.servers:
            return [Address(host, self.port) for host in self.advertise]
        return [Address(self.advertise[0], self.port + n) for n in range(self.servers)]

    @property
    def routes(self) -> list[Address]:
        """Return the address at which the other servers reach each server."""
        return [Address(host, port + self.servers) for host, port in self.addresses]

    @property
    def leaves_loopback(self) -> bool:
        return not all(map(is_loopback, (*self.advertise, self.listen or "localhost")))

    @property
    def uses_tls(self) -> bool:
        return self.leaves_loopback or bool(self.cert or self.alias)

    @property
    def url(self) -> str:
        scheme = "tls" if self.uses_tls else "nats"
        return ",".join(f"{scheme}://{address}" for address in self.addresses)

    @property
    def names(self) -> set[str]:
        """Return the certificate's host names. Loopback is included, for forwarded ports."""
        names = {*self.advertise, *self.alias, "localhost", "127.0.0.1", "::1"}
        return names | ({self.listen or "localhost"} - {*EVERY_ADDRESS})

    def needs_restart_from(self, running: Self) -> bool:
        return any(getattr(self, name) != getattr(running, name) for name in _FIXED_AT_START)

    def listener(self, number: int) -> Address:
        """Return the address that server `number`, counted from 1, listens on."""
        if not 1 <= number <= self.servers:
            raise VoleryError("invalid", f"--server: this cluster has {self.servers} bus server(s)")
        host, port = self.addresses[number - 1]
        return Address(self.listen or (host if is_loopback(host) else "0.0.0.0"), port)

    @classmethod
    def read(cls, home: Path) -> Self:
        path = home / PLAN_FILE
        try:
            return cls.model_validate_json(path.read_text("utf-8-sig", errors="replace"))
        except FileNotFoundError:
            message = f"no bus is configured: {path} is missing; run `volery init`"
            raise VoleryError("not_found", message) from None
        except ValidationError as error:
            raise VoleryError.from_validation(error, path) from None

    def write(self, home: Path) -> None:
        write_private(home / PLAN_FILE, self.model_dump_json(indent=2).encode() + b"\n")
