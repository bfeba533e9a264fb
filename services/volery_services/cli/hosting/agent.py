"""Turns the settings and the flags of `volery serve agent` into a running agent."""

import asyncio
import contextlib
import logging
import os
import shutil
import socket
import sys
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

import structlog

from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.features import Feature
from volery.messages.profile import IMAGES_ARE_OFF, Profile
from volery.transport.bus import Bus
from volery.transport.home import (
    AGENT_CREDENTIAL,
    SERVICE_CREDENTIAL,
    Credential,
    credential_file,
    is_loopback,
)
from volery.wire import build
from volery_services.agent import service
from volery_services.agent.images import trial
from volery_services.agent.isolation import findings
from volery_services.agent.isolation.data_folders import open_to_all_users
from volery_services.agent.isolation.mount_table import paths_to
from volery_services.agent.isolation.tenancy import IsolationSettings
from volery_services.agent.node import capacity, gpus, interfaces
from volery_services.agent.runner.restart import RestartFiles
from volery_services.agent.settings import AgentSettings, ImageSettings
from volery_services.cli.hosting.settings import NodeOptions, Settings, data_variable

log = structlog.get_logger()


class AgentLauncher:
    """Inspects the machine when it is created, so that a bad setup fails before anything starts."""

    def __init__(self, home: Path, settings: Settings, node: NodeOptions) -> None:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._home, self._settings, self._node = home, settings, node
        self._gpus = gpus.discover(node.gpus)
        self._isolation = isolation = _isolation(home, settings, filter(None, node.data.values()))
        findings.require_accounts(isolation)
        self._cgroups, on_limits = findings.check_limits(settings.cgroup, claim=True)
        on_accounts = findings.check_accounts(isolation, _credentials(home))
        self._is_hidden = findings.hides_credential(isolation, _credentials(home))
        self._sharing = isolation.sharing(self._is_hidden)
        self._findings = (on_limits, on_accounts, findings.check_users(isolation, self._is_hidden))
        self._images = _check_images(home, settings, isolation, self._gpus)

    async def run(self, bus: Bus) -> None:
        """Run the agent until it is cancelled."""
        settings, node = self._settings, self._node
        name = _name(node, bus.credential.node)
        structlog.contextvars.bind_contextvars(node=name)
        self._log_isolation()
        await asyncio.to_thread(_open_data_dirs, self._isolation, settings.data_dirs)
        folder = _node_folder(self._home, name)
        earlier = None if bus.is_connected else RestartFiles(folder).address
        address = node.address or earlier or await address_for_peers(bus)
        interface = interfaces.with_address(address)
        agent = AgentSettings(
            name=name,
            folder=folder,
            profile=self._profile(address, interface.bandwidth if interface else 0),
            cache_bytes=self._cache_bytes(),
            gpus=self._gpus,
            interface=interface,
            variables={data_variable(data): path for data, path in node.data.items() if path},
            isolation=self._isolation,
            images=ImageSettings(
                self._images.tools,
                tuple(settings.insecure_registries),
                settings.registry_wait.total_seconds(),
                tuple(settings.cdi_dirs),
                self._images.overlays_scratch,
            ),
            cgroups=self._cgroups,
            processes_per_cpu=settings.processes_per_cpu,
            probe_port=node.probe_port,
            evict_on_exit=node.evict_on_exit or node.drain_on_exit is not None,
            drain_on_exit_s=node.drain_on_exit.total_seconds() if node.drain_on_exit else 0,
            drain_last_agent=settings.drain_last_agent,
            output_cap=settings.output_limit,
            abandon_after_s=settings.abandon_after.total_seconds(),
            health_command=settings.node_health_command,
            health_interval_s=settings.node_health_interval.total_seconds(),
            min_free_disk=settings.min_free_disk,
            overload_at=settings.overload_at,
        )
        await service.run(bus, agent)

    def _log_isolation(self) -> None:
        limits, isolation = self._cgroups.mode, self._isolation.mode
        modes = {"limits": limits, "isolation": isolation, "users": self._sharing}
        for finding in self._findings:
            advice = {"advice": finding.advice} if finding.advice else {}
            level = logging.WARNING if finding.is_fault else logging.INFO
            log.log(level, finding.text, mode=modes[finding.topic], **advice)
        if self._settings.images:
            log.info(self._images.summary)

    def _disks(self) -> list[Path]:
        isolation = self._isolation
        disks = [self._home, *([isolation.work_dir] if isolation.has_accounts else [])]
        return [disk for disk in disks if disk.is_dir()]

    def _cache_bytes(self) -> int:
        if (size := self._settings.cache_size) is not None:
            return size
        # Only images need a large cache, and its disk may be the bus's too.
        disks = self._disks() if self._images.tools else []
        return capacity.cache_bytes(shutil.disk_usage(disk).total for disk in disks)

    def _profile(self, address: str, link_speed: int) -> Profile:
        """Describe what the node offers: what its flags say, or else what the machine has."""
        node, isolation, reserve = self._node, self._isolation, self._settings.min_free_disk
        free = [capacity.disk_bytes(disk, reserve) for disk in self._disks()]
        return build(
            Profile,
            host=node.host or socket.gethostname(),
            address=address,
            millicpus=round(1000 * (node.cpus or capacity.cpus())),
            memory_bytes=capacity.memory_to_offer() if node.memory is None else node.memory,
            gpus=len(self._gpus.devices),
            disk_bytes=min(free, default=0) if node.disk is None else node.disk,
            bandwidth=link_speed if node.bandwidth is None else node.bandwidth,
            resources=node.resource,
            labels=capacity.labels() | self._gpus.labels | node.label,
            data=sorted(node.data),
            pool=node.pool,
            team=node.team,
            lend=node.lend,
            limited_by=self._cgroups.mode,
            isolation=isolation.mode,
            sharing=self._sharing,
            hides_credential=self._is_hidden,
            features=tuple(it for it in Feature if it not in self._images.lacking),
            image_problem=self._images.problem,
        )


def must_start_without_bus(home: Path, node: NodeOptions, credential: Credential) -> bool:
    """Return whether the node's last agent has left ranks, or nodes that need its word."""
    return RestartFiles(_node_folder(home, _name(node, credential.node))).is_needed


def _node_folder(home: Path, name: str) -> Path:
    return home / "nodes" / subjects.token(name)


def check_isolation(home: Path, settings: Settings) -> list[findings.IsolationFinding]:
    """Report how an agent that was started here would isolate its jobs, changing nothing."""
    isolation, credentials = _isolation(home, settings), _credentials(home)
    return [
        findings.check_limits(settings.cgroup)[1],
        findings.check_accounts(isolation, credentials),
        findings.check_users(isolation, findings.hides_credential(isolation, credentials)),
    ]


def check_images(home: Path, settings: Settings) -> trial.ImageSupport:
    """Report whether an agent that was started here would run images, by running one."""
    return _check_images(home, settings, _isolation(home, settings), gpus.discover(None))


def _check_images(
    home: Path, settings: Settings, isolation: IsolationSettings, offered: gpus.Gpus
) -> trial.ImageSupport:
    if not settings.images:
        return trial.ImageSupport(problem=IMAGES_ARE_OFF)
    if not (support := trial.check(isolation, home)).tools:
        return support
    return support._replace(problem=trial.gpu_problem(offered, settings.cdi_dirs))


def _open_data_dirs(isolation: IsolationSettings, folders: list[str]) -> None:
    if not (isolation.has_accounts and isolation.data_account):
        return
    for folder in folders:
        try:
            open_to_all_users(folder, isolation.data_account, isolation.guest_uid)
        except (OSError, RecursionError) as error:
            log.warning("jobs may be unable to write to a folder", folder=folder, cause=str(error))


def _name(node: NodeOptions, credential_node: str | None) -> str:
    """Choose the node's name. A node's own credential is valid for only one name."""
    if credential_node and node.name not in (None, credential_node):
        raise VoleryError("invalid", f"--name: this credential is node {credential_node}'s")
    return node.name or credential_node or node.host or socket.gethostname()


def _isolation(home: Path, settings: Settings, data_sets: Iterable[str] = ()) -> IsolationSettings:
    """Work out which accounts jobs run as, and which paths are hidden, cleaned or left alone."""
    secret = [*map(Path, settings.hide), home, *(path.parent for path in _credentials(home))]
    hidden = {way for path in secret for way in paths_to(str(path))} if settings.hide else set()
    run_as, work_dir = settings.run_as, Path(settings.work_dir)
    with contextlib.suppress(VoleryError):  # A node that has its own credential serves a team.
        if run_as == "auto" and Credential.read(credential_file(AGENT_CREDENTIAL, home)).node:
            run_as = "submitter"
    in_use = map(Path, (sys.prefix, __file__, *settings.data_dirs, *data_sets))
    needed = [*secret, work_dir, *in_use]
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


async def address_for_peers(bus: Bus) -> str:
    """Return this node's address for other nodes, avoiding loopback if the bus is not on it.

    On the head, the bus's host name may resolve to loopback, which other nodes cannot use.
    """
    address = await bus.local_address()
    is_for_others = not is_loopback(urlsplit(bus.credential.servers[0]).hostname or "")
    if is_for_others and is_loopback(address) and (outward := interfaces.first_external()):
        return str(outward.address.ip)
    return address
