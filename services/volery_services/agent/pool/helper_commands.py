"""Runs a health command or an installer under a keeper, so that it leaves no process behind."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import Mapping
from pathlib import Path

from volery.messages.protocol import Cause, RankEnd
from volery_services.agent.keeper import protocol
from volery_services.agent.keeper.launch import LaunchSpec
from volery_services.agent.pool.keeper_pool import KeeperPool

_DYING_S = 2.0
_SHARED_MEMORY = "/dev/shm"


def launch_spec(argv: list[str], cwd: str, env: Mapping[str, str], timeout_s: float) -> LaunchSpec:
    """Return the spec of a helper command that has the agent's rights and no resource limits."""
    marker, deadlines = secrets.token_hex(8), {"kill_wait_s": 0, "time_limit_s": timeout_s}
    env = {**env, "PWD": cwd, protocol.MARKER: marker}
    spec = LaunchSpec(id=marker, program=argv[0], argv=argv, env=env, cwd=cwd, deadlines=deadlines)
    spec.dies_with_agent = True
    return spec


async def run(pool: KeeperPool, spec: LaunchSpec) -> tuple[RankEnd, str]:
    """Run a helper command to completion, and return its end and its output."""
    if spec.ids and spec.mounts is None and pool.isolation.has_mounts:
        # A package's build runs a user's code, which must not see other users' processes either.
        is_needed = Path(spec.cwd).is_relative_to(_SHARED_MEMORY)
        spec.mounts = [] if is_needed else [(_SHARED_MEMORY, None, [])]
    keeper = pool.take()
    try:
        keeper.run(spec, math.inf)
        end = await pool.wait_for_end(keeper)
        spools = (keeper.folder / name for name in (protocol.STDOUT, protocol.STDERR))
        return end, " ".join(p.read_text(errors="replace") for p in spools if p.exists())
    except BaseException:
        keeper.send(protocol.KILL, Cause.STOPPED.value)
        keeper.is_reusable = False
        if keeper.spec:  # The caller may be about to remove what the command is writing to.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DYING_S):
                    await pool.wait_for_end(keeper)
        raise
    finally:
        await pool.release(keeper)
