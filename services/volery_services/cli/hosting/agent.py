"""From the flags of `volery serve agent` to a running agent."""

import asyncio
import contextlib
import logging
import os
import re
import socket
import sys
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import structlog
from pydantic import AfterValidator, Field

from volery import limits
from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.features import Feature
from volery.messages.profile import Profile
from volery.messages.spec import Counters, Cpus, Gpus, Labels, Name, Text
from volery.transport.bus import Bus
from volery.transport.home import (
    AGENT_CREDENTIAL,
    SERVICE_CREDENTIAL,
    Credential,
    credential_file,
    is_loopback,
)
from volery.units import Bandwidth, Bytes, Duration
from volery.wire import Request, build
from volery_services.cli.hosting.settings import Settings

if TYPE_CHECKING:
    from volery_services.agent.isolation.findings import IsolationFinding
    from volery_services.agent.isolation.tenancy import IsolationSettings

log = structlog.get_logger()


def _variable_for(data_set: str) -> str:
    return "VOLERY_DATA_" + re.sub("[^A-Z0-9]", "_", data_set.upper())


def _found(data: dict[str, str | None]) -> dict[str, str | None]:
    owners: dict[str, str] = {}
    for name, path in data.items():
        if path is None:
            continue
        if not os.path.exists(os.path.expanduser(path)):
            raise ValueError(f"{name} is said to be at {path!r}, which does not exist")
        if (other := owners.setdefault(_variable_for(name), name)) != name:
            raise ValueError(f"{other} and {name} would both be in {_variable_for(name)}")
    return {name: path and os.path.abspath(os.path.expanduser(path)) for name, path in data.items()}


class NodeOptions(Request):
    name: Name | None = None
    host: Name | None = None
    cpus: Cpus | None = None
    memory: Bytes | None = None
    gpus: Gpus | None = None
    disk: Bytes | None = None
    bandwidth: Bandwidth | None = None
    resource: Counters = Field(default_factory=dict)
    label: Labels = Field(default_factory=dict)
    data: Annotated[dict[Name, Text | None], AfterValidator(_found)] = Field(
        default_factory=dict, max_length=limits.LABELS
    )
    """The data sets that the node holds, each with its path if it has one."""
    address: Name | None = None
    probe_port: int = 0
    evict_on_exit: bool = False
    drain_on_exit: Duration | None = None


def agent_runner(
    home: Path, settings: Settings, node: NodeOptions
) -> Callable[[Bus], Awaitable[None]]:
    from volery_services.agent import service
    from volery_services.agent.isolation import findings
    from volery_services.agent.node import gpus, interfaces
    from volery_services.agent.settings import AgentSettings

    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    devices = gpus.find(node.gpus)
    isolation = _isolation(home, settings, filter(None, node.data.values()))
    findings.require_accounts(isolation)
    cgroups, on_limits = findings.check_limits(settings.cgroup, claim=True)
    on_accounts = findings.check_accounts(isolation, _credentials(home))
    is_hidden = findings.hides_credential(isolation, _credentials(home))
    sharing = isolation.sharing(is_hidden)
    modes = {"limits": cgroups.mode, "isolation": isolation.mode, "users": sharing}

    async def run(bus: Bus) -> None:
        name = _name(node, bus.credential.node)
        structlog.contextvars.bind_contextvars(node=name)
        for finding in (on_limits, on_accounts, findings.check_users(isolation, is_hidden)):
            advice = {"advice": finding.advice} if finding.advice else {}
            level = logging.WARNING if finding.is_fault else logging.INFO
            log.log(level, finding.text, mode=modes[finding.topic], **advice)
        await asyncio.to_thread(_open_data_dirs, isolation, settings.data_dirs)
        address = node.address or await address_for_peers(bus)
        interface = interfaces.with_address(address)
        disks = [home, *([isolation.work_dir] if isolation.has_accounts else [])]
        offer = _offer(node, disks, settings, interface.bandwidth if interface else 0)
        profile = build(
            Profile,
            address=address,
            gpus=len(devices),
            limited_by=cgroups.mode,
            isolation=isolation.mode,
            sharing=sharing,
            hides_credential=is_hidden,
            features=tuple(Feature),
            **offer,
        )
        agent = AgentSettings(
            name=name,
            folder=home / "nodes" / subjects.token(name),
            profile=profile,
            cache_bytes=settings.cache_size,
            devices=devices,
            interface=interface,
            variables={_variable_for(data): path for data, path in node.data.items() if path},
            isolation=isolation,
            cgroups=cgroups,
            processes_per_cpu=settings.processes_per_cpu,
            probe_port=node.probe_port,
            evict_on_exit=node.evict_on_exit or node.drain_on_exit is not None,
            drain_on_exit_s=node.drain_on_exit.total_seconds() if node.drain_on_exit else 0,
            output_cap=settings.output_limit,
            abandon_after_s=settings.abandon_after.total_seconds(),
            health_command=settings.node_health_command,
            health_interval_s=settings.node_health_interval.total_seconds(),
            min_free_disk=settings.min_free_disk,
            overload_at=settings.overload_at,
        )
        await service.run(bus, agent)

    return run


def examine(home: Path, settings: Settings) -> "list[IsolationFinding]":
    """How an agent that was started from here would isolate its jobs. Changes nothing."""
    from volery_services.agent.isolation import findings

    isolation, credentials = _isolation(home, settings), _credentials(home)
    return [
        findings.check_limits(settings.cgroup)[1],
        findings.check_accounts(isolation, credentials),
        findings.check_users(isolation, findings.hides_credential(isolation, credentials)),
    ]


def _open_data_dirs(isolation: "IsolationSettings", folders: list[str]) -> None:
    from volery_services.agent.isolation.data_folders import open_to_all_users

    if not (isolation.has_accounts and isolation.data_account):
        return
    for folder in folders:
        try:
            open_to_all_users(folder, isolation.data_account, isolation.guest_uid)
        except (OSError, RecursionError) as error:
            log.warning("jobs may be unable to write to a folder", folder=folder, cause=str(error))


def _name(node: NodeOptions, credited: str | None) -> str:
    """A node's own credential speaks for one name only."""
    if credited and node.name not in (None, credited):
        raise VoleryError("invalid", f"--name: this credential is node {credited}'s")
    return node.name or credited or node.host or socket.gethostname()


def _isolation(
    home: Path, settings: Settings, data_sets: Iterable[str] = ()
) -> "IsolationSettings":
    from volery_services.agent.isolation.mount_table import paths_to
    from volery_services.agent.isolation.tenancy import IsolationSettings

    secret = [*map(Path, settings.hide), home, *(path.parent for path in _credentials(home))]
    hidden = {way for path in secret for way in paths_to(str(path))} if settings.hide else set()
    run_as, work_dir = settings.run_as, Path(settings.work_dir)
    with contextlib.suppress(VoleryError):  # A joined node is a team's, even if the log forgets.
        if run_as == "auto" and Credential.read(credential_file(AGENT_CREDENTIAL, home)).node:
            run_as = "submitter"
    needed = [
        *secret,
        work_dir,
        *map(Path, (sys.prefix, __file__, *settings.data_dirs, *data_sets)),
    ]
    return IsolationSettings(
        run_as,
        settings.min_uid,
        settings.guest_uid,
        work_dir,
        tuple(sorted(hidden)),
        trusts_users=settings.trust_users,
        cleaned=tuple(sorted(set(map(os.path.realpath, settings.clean)))),
        spared=tuple({*map(str, needed), *map(os.path.realpath, needed)}),
        data_account=settings.data_account,
    )


def _credentials(home: Path) -> list[Path]:
    return [credential_file(name, home) for name in (AGENT_CREDENTIAL, SERVICE_CREDENTIAL)]


def _offer(
    node: NodeOptions, disks: list[Path], settings: Settings, link_speed: int
) -> dict[str, object]:
    from volery_services.agent.node import capacity

    free = [capacity.disk_bytes(disk, settings.min_free_disk) for disk in disks if disk.is_dir()]
    return {
        "host": node.host or socket.gethostname(),
        "millicpus": round(1000 * (node.cpus or capacity.cpus())),
        "memory_bytes": capacity.memory_bytes() if node.memory is None else node.memory,
        "disk_bytes": min(free, default=0) if node.disk is None else node.disk,
        "bandwidth": link_speed if node.bandwidth is None else node.bandwidth,
        "resources": node.resource,
        "labels": capacity.labels() | node.label,
        "data": sorted(node.data),
    }


async def address_for_peers(bus: Bus) -> str:
    """On the head, the bus's name may lead to loopback, which is no use to them."""
    from volery_services.agent.node import interfaces

    address = await bus.local_address()
    is_for_others = not is_loopback(urlsplit(bus.credential.servers[0]).hostname or "")
    if is_for_others and is_loopback(address) and (outward := interfaces.first_external()):
        return str(outward.address.ip)
    return address
