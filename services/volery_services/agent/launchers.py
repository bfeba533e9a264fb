"""Tells the ranks of a gang about each other, in the words that torchrun and mpirun listen for."""

import os
import secrets
import shlex
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from volery.protocol import Assignment, Gang, Peer, RankReady
from volery.spec import JobSpec
from volery.wire import encode
from volery_services.agent import interfaces, layout
from volery_services.agent.effects import Launch
from volery_services.agent.interfaces import Interface
from volery_services.agent.programs import bare_python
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
        return (
            Meeting(alone(assignment, ready.port, settings), ready.master_port) if ready else None
        )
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


def introduce(
    meeting: Meeting,
    spec: JobSpec,
    env: Mapping[str, str],
    folder: Path,
    interface: Interface | None,
    starts_in_scratch: bool,
) -> Variables:
    """Write the gang's files into `folder`, and return `env` with what leads launchers to them."""
    gang, master_port = meeting
    (folder / layout.GANG).write_bytes(encode(gang))
    (folder / layout.HOSTS).write_text(host_file(gang, spec))
    facts = {
        "VOLERY_HOSTFILE": str(folder / layout.HOSTS),
        "MASTER_ADDR": gang.peers[0].address,
        "MASTER_PORT": str(master_port),
    }
    # Gloo would go by the host name, which often resolves to loopback.
    advice = {"GLOO_SOCKET_IFNAME": interface.name} if interface else {}
    if spec.launch == "each":
        return {**advice, **env, **facts, **_for_torch(gang, master_port)}
    _install_remote_start(folder)
    # Under a variable of Slurm's, mpirun would turn to `srun`.
    kept = {name: value for name, value in env.items() if not name.startswith("SLURM_")}
    path = os.pathsep.join((env.get("PATH", os.defpath), str(folder / layout.PROGRAMS)))
    advice |= _advice_for_mpi(gang, interface)
    if gang.rank:  # Only what rank 0 lacks can differ by node, since mpirun passes its own on.
        names = ("OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base")
        advice |= dict.fromkeys(names, str(folder))
        if starts_in_scratch:  # mpirun turns to HOME where a node lacks the folder that it is in.
            facts["HOME"] = env["VOLERY_SCRATCH"]
    return {**advice, **kept, **facts, **_for_mpi(folder), "PATH": path}


def host_file(gang: Gang, spec: JobSpec) -> str:
    """A line for each address, rank 0's first, with a slot for each whole CPU or else rank."""
    ranks_at = Counter(peer.address for peer in gang.peers)
    slots = max(int(spec.cpus), 1)
    return "".join(f"{address} slots={ranks * slots}\n" for address, ranks in ranks_at.items())


def stand_by(folder: Path) -> list[str]:
    """What the other ranks run when only the first runs the job's command."""
    return [*bare_python("remote.server"), str(folder / layout.GANG)]


def unreachable_peer(gang: Gang) -> str | None:
    """Why the gang could never meet, if that shows in its addresses. All ranks find the same."""
    if outward := {peer.host for peer in gang.peers if not interfaces.is_loopback(peer.address)}:
        for peer in gang.peers:
            if interfaces.is_loopback(peer.address) and outward != {peer.host}:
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


def _for_mpi(folder: Path) -> Variables:
    """Open MPI 4 reads the `OMPI_` names, and 5 the `PRTE_` ones."""
    return {
        "OMPI_MCA_orte_default_hostfile": str(folder / layout.HOSTS),
        "OMPI_MCA_plm_rsh_agent": layout.REMOTE_START,
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "PRTE_MCA_prte_default_hostfile": str(folder / layout.HOSTS),
        "PRTE_MCA_plm_ssh_agent": layout.REMOTE_START,
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
    }


def _advice_for_mpi(gang: Gang, interface: Interface | None) -> Variables:
    advice = {
        # Shared memory in files is named by host name, which nodes may share, and outlives a KILL.
        "OMPI_MCA_shmem": "sysv",
        # Every job on a machine would bind to the same first cores.
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
    }
    # It would also try networks that lead to no peer, such as Docker's bridge.
    addresses = {peer.address for peer in gang.peers}
    if interface and len(addresses) > 1 and all(map(interface.is_beside, addresses)):
        names = ("OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include")
        advice |= dict.fromkeys(names, str(interface.address.network))
    return advice


def _install_remote_start(folder: Path) -> None:
    """It is found by PATH, since mpirun would split a path with a space in it."""
    command = shlex.join([*bare_python("remote.client"), str(folder / layout.GANG)])
    (folder / layout.PROGRAMS).mkdir()
    program = folder / layout.PROGRAMS / layout.REMOTE_START
    program.write_text(f'#!/bin/sh\nexec {command} "$@"\n', encoding=sys.getfilesystemencoding())
    program.chmod(0o700)
