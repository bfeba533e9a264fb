"""Tells a gang's ranks about each other, in the variables and files of torchrun and mpirun."""

import os
import secrets
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from volery.messages.protocol import Assignment, Gang, Peer, RankReady
from volery.messages.stored_job import StoredJob
from volery.transport.home import is_loopback
from volery.wire import encode
from volery_services.agent import layout
from volery_services.agent.core.effects import Launch
from volery_services.agent.isolation.tenant import Tenant
from volery_services.agent.launch import mpi
from volery_services.agent.node.interfaces import Interface
from volery_services.agent.settings import AgentSettings

Variables = dict[str, str]

_NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"
_NCCL_SETTINGS = Path("/etc/nccl.conf")


class GangSetup(NamedTuple):
    gang: Gang
    master_port: int

    @property
    def ports(self) -> tuple[int, ...]:
        """The gang's ports that this rank must keep reserved on its node."""
        own = self.gang.peers[self.gang.rank].port
        return (own,) if self.gang.rank else (own, self.master_port)


def gang_setup(
    launch: Launch, ready: RankReady | None, settings: AgentSettings
) -> GangSetup | None:
    """Return the rank's gang, if any. The rendezvous overrules the ports that we offered."""
    assignment = launch.assignment
    if not (rendezvous := launch.rendezvous):
        if not ready:
            return None
        return GangSetup(gang_of_one(assignment, ready.port, settings), ready.master_port)
    gang = Gang(
        rank=assignment.rank,
        peers=rendezvous.peers,
        secret=rendezvous.secret,
        links=rendezvous.links,
        grace_s=assignment.grace.most_s,
    )
    return GangSetup(gang, rendezvous.master_port)


def gang_of_one(assignment: Assignment, port: int, settings: AgentSettings) -> Gang:
    """Return a gang whose only member is this rank."""
    peer = Peer(settings.name, settings.profile.host, settings.profile.address, port)
    secret, grace_s = secrets.token_hex(), assignment.grace.most_s
    return Gang(rank=0, peers=[peer], secret=secret, links=[], grace_s=grace_s)


def write_files(gang: Gang, spec: StoredJob, folder: Path, tenant: Tenant) -> None:
    tenant.write(folder / layout.GANG, encode(gang))
    tenant.write(folder / layout.HOSTS, host_file(gang, spec).encode())
    if spec.launch == "first":
        mpi.install_remote_start(folder, spec, tenant)


def environment(
    gang_setup: GangSetup,
    spec: StoredJob,
    env: Mapping[str, str],
    folder: Path,
    interface: Interface | None,
    starts_in_scratch: bool,
) -> Variables:
    """Return `env` plus the variables that point launchers to the gang and its host file."""
    gang, master_port = gang_setup
    required = {
        "VOLERY_HOSTFILE": str(folder / layout.HOSTS),
        "MASTER_ADDR": gang.peers[0].address,
        "MASTER_PORT": str(master_port),
    }
    defaults = _interface_variables(interface)
    if spec.launch == "each":
        return {**defaults, **env, **required, **_for_torch(gang, master_port)}
    if gang.rank and starts_in_scratch:  # mpirun uses HOME where its own cwd is missing.
        required["HOME"] = env["VOLERY_SCRATCH"]
    return mpi.environment({**defaults, **env, **required}, gang, folder, interface)


def host_file(gang: Gang, spec: StoredJob) -> str:
    """Return an MPI host file, rank 0's address first. Each rank has a slot per CPU, at least 1."""
    ranks_at = Counter(peer.address for peer in gang.peers)
    slots = max(int(spec.cpus), 1)
    return "".join(f"{address} slots={ranks * slots}\n" for address, ranks in ranks_at.items())


def unreachable_peer(gang: Gang) -> str | None:
    """Return an error message if a peer has a loopback address that other hosts cannot reach."""
    if outward := {peer.host for peer in gang.peers if not is_loopback(peer.address)}:
        for peer in gang.peers:
            if is_loopback(peer.address) and outward != {peer.host}:
                remedy = "start its agent with --address"
                return f"other hosts cannot reach node {peer.node} at {peer.address}; {remedy}"
    return None


def _interface_variables(interface: Interface | None) -> Variables:
    """Point Gloo and NCCL to the node's address, unless the node has its own setting for NCCL.

    Gloo would go by the host name, which often resolves to loopback. NCCL might hang on an
    interface that is up but leads nowhere. Its `=` asks for the whole name, and not a prefix.
    """
    variables = {"GLOO_SOCKET_IFNAME": interface.name} if interface else {}
    if _NCCL_INTERFACE in os.environ:
        variables[_NCCL_INTERFACE] = os.environ[_NCCL_INTERFACE]
    elif interface and not _is_in_nccl_settings():
        variables[_NCCL_INTERFACE] = f"={interface.name}"
    return variables


def _is_in_nccl_settings() -> bool:
    try:
        lines = _NCCL_SETTINGS.read_text(errors="replace").splitlines()
    except OSError:
        return False
    return any(line.startswith(f"{_NCCL_INTERFACE}=") for line in lines)


def _for_torch(gang: Gang, master_port: int) -> Variables:
    """Return torchrun's flags as `PET_` variables, and those that torch reads without torchrun."""
    return {
        "PET_NNODES": str(len(gang.peers)),
        "PET_NODE_RANK": str(gang.rank),
        "PET_MASTER_ADDR": gang.peers[0].address,
        "PET_MASTER_PORT": str(master_port),
        "WORLD_SIZE": str(len(gang.peers)),
        "RANK": str(gang.rank),
        "LOCAL_RANK": "0",  # This indexes the visible GPUs, which are all this rank's.
    }
