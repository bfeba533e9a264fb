"""Tells the ranks of a gang about each other, in the words that torchrun and mpirun listen for."""

import secrets
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from volery.messages.protocol import Assignment, Gang, Peer, RankReady
from volery.messages.stored_job import StoredJob
from volery.transport.home import is_loopback
from volery.wire import encode
from volery_services.agent.core.effects import Launch
from volery_services.agent.isolation.tenant import Tenant
from volery_services.agent.launch import mpi
from volery_services.agent.node.interfaces import Interface
from volery_services.agent.pool import layout
from volery_services.agent.settings import AgentSettings

Variables = dict[str, str]


class Meeting(NamedTuple):
    gang: Gang
    master_port: int

    @property
    def ports(self) -> tuple[int, ...]:
        """Those on this rank's node."""
        own = self.gang.peers[self.gang.rank].port
        return (own,) if self.gang.rank else (own, self.master_port)


def meeting(launch: Launch, ready: RankReady | None, settings: AgentSettings) -> Meeting | None:
    """A muster's ports count, and not ours: an earlier agent may have offered others."""
    assignment = launch.assignment
    if not (muster := launch.muster):
        if not ready:
            return None
        return Meeting(alone(assignment, ready.port, settings), ready.master_port)
    gang = Gang(
        rank=assignment.rank,
        peers=muster.peers,
        secret=muster.secret,
        links=muster.links,
        grace_s=assignment.grace.most_s,
    )
    return Meeting(gang, muster.master_port)


def alone(assignment: Assignment, port: int, settings: AgentSettings) -> Gang:
    peer = Peer(settings.name, settings.profile.host, settings.profile.address, port)
    secret, grace_s = secrets.token_hex(), assignment.grace.most_s
    return Gang(rank=0, peers=[peer], secret=secret, links=[], grace_s=grace_s)


def write_files(gang: Gang, spec: StoredJob, folder: Path, tenant: Tenant) -> None:
    tenant.write(folder / layout.GANG, encode(gang))
    tenant.write(folder / layout.HOSTS, host_file(gang, spec).encode())
    if spec.launch == "first":
        mpi.install_remote_start(folder, tenant)


def introduce(
    meeting: Meeting,
    spec: StoredJob,
    env: Mapping[str, str],
    folder: Path,
    interface: Interface | None,
    starts_in_scratch: bool,
) -> Variables:
    """Return `env` with what leads launchers to the gang, and to its files in `folder`."""
    gang, master_port = meeting
    facts = {
        "VOLERY_HOSTFILE": str(folder / layout.HOSTS),
        "MASTER_ADDR": gang.peers[0].address,
        "MASTER_PORT": str(master_port),
    }
    # Gloo would go by the host name, which often resolves to loopback.
    advice = {"GLOO_SOCKET_IFNAME": interface.name} if interface else {}
    if spec.launch == "each":
        return {**advice, **env, **facts, **_for_torch(gang, master_port)}
    if gang.rank and starts_in_scratch:  # mpirun turns to HOME if a node lacks its own folder.
        facts["HOME"] = env["VOLERY_SCRATCH"]
    return mpi.environment({**advice, **env, **facts}, gang, folder, interface)


def host_file(gang: Gang, spec: StoredJob) -> str:
    """A line for each address, rank 0's first, with a slot for each whole CPU or else rank."""
    ranks_at = Counter(peer.address for peer in gang.peers)
    slots = max(int(spec.cpus), 1)
    return "".join(f"{address} slots={ranks * slots}\n" for address, ranks in ranks_at.items())


def unreachable_peer(gang: Gang) -> str | None:
    """Why the gang could never meet, if that shows in its addresses. All ranks find the same."""
    if outward := {peer.host for peer in gang.peers if not is_loopback(peer.address)}:
        for peer in gang.peers:
            if is_loopback(peer.address) and outward != {peer.host}:
                remedy = "start its agent with --address"
                return f"other hosts cannot reach node {peer.node} at {peer.address}; {remedy}"
    return None


def _for_torch(gang: Gang, master_port: int) -> Variables:
    """`PET_` variables are torchrun's flags. A script that runs without it reads the others."""
    return {
        "PET_NNODES": str(len(gang.peers)),
        "PET_NODE_RANK": str(gang.rank),
        "PET_MASTER_ADDR": gang.peers[0].address,
        "PET_MASTER_PORT": str(master_port),
        "WORLD_SIZE": str(len(gang.peers)),
        "RANK": str(gang.rank),
        "LOCAL_RANK": "0",  # It indexes the visible GPUs, which are this rank's alone.
    }
