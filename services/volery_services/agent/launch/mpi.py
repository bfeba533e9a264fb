"""Configures Open MPI to run on the job's nodes. The `PRTE_` variables are for its release 5."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from volery.messages.protocol import Gang
from volery.messages.stored_job import StoredJob
from volery_services.agent import layout
from volery_services.agent.images import own_python
from volery_services.agent.isolation.tenant import Tenant
from volery_services.agent.node.interfaces import Interface
from volery_services.agent.pool.environment import bare_python

_HOST_FILE = ("OMPI_MCA_orte_default_hostfile", "PRTE_MCA_prte_default_hostfile")
_REMOTE_START = ("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent")
_NO_RELAYING = ("OMPI_MCA_plm_rsh_no_tree_spawn", "PRTE_MCA_plm_ssh_no_tree_spawn")
_BINDING = ("OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy")
_SESSION_FOLDER = ("OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base")
_NETWORK = ("OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include")


def stand_by(folder: Path, spec: StoredJob) -> list[str]:
    """Return the command of the other ranks under `--launch first`: the remote start server."""
    return [*_python(spec, "remote.server"), str(folder / layout.GANG)]


def install_remote_start(folder: Path, spec: StoredJob, tenant: Tenant) -> None:
    command = shlex.join([*_python(spec, "remote.client"), str(folder / layout.GANG)])
    (folder / layout.PROGRAMS).mkdir(0o700)
    program = folder / layout.PROGRAMS / layout.REMOTE_START
    tenant.write(program, os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'), 0o700)
    tenant.hand_over(program.parent)
    tenant.make_folder(folder / layout.MPI_SESSION)


def environment(
    env: Mapping[str, str], gang: Gang, folder: Path, interface: Interface | None
) -> dict[str, str]:
    return {
        **_defaults(gang, folder, interface),
        # If mpirun saw a variable of Slurm's, it would use `srun`.
        **{name: value for name, value in env.items() if not name.startswith("SLURM_")},
        **dict.fromkeys(_HOST_FILE, str(folder / layout.HOSTS)),
        **dict.fromkeys(_NO_RELAYING, "1"),
        # Use a bare name and PATH, since mpirun would split a path that has a space.
        **dict.fromkeys(_REMOTE_START, layout.REMOTE_START),
        "PATH": os.pathsep.join((env.get("PATH", os.defpath), str(folder / layout.PROGRAMS))),
    }


def _python(spec: StoredJob, module: str) -> list[str]:
    return own_python.find().bare(module) if spec.image else bare_python(module)


def _defaults(gang: Gang, folder: Path, interface: Interface | None) -> dict[str, str]:
    # With binding, every job on a machine would use the same first cores.
    defaults = dict.fromkeys(_BINDING, "none")
    # File-backed shared memory clashes between nodes of one host, and survives SIGKILL.
    defaults["OMPI_MCA_shmem"] = "sysv"
    if gang.rank:  # mpirun would pass rank 0's on to nodes that lack that folder.
        defaults |= dict.fromkeys(_SESSION_FOLDER, str(folder / layout.MPI_SESSION))
    # Otherwise MPI would try networks that reach no peer, such as Docker's bridge.
    addresses = {peer.address for peer in gang.peers}
    if interface and len(addresses) > 1 and all(map(interface.is_on_subnet, addresses)):
        defaults |= dict.fromkeys(_NETWORK, str(interface.address.network))
    return defaults
