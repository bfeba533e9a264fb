"""Runs a health command or an installer under a keeper, which leaves none of it behind."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from volery.messages.protocol import Cause, RankEnd
from volery_services.agent.keeper import files, rights
from volery_services.agent.keeper.files import MARKER
from volery_services.agent.keeper.mounts import Mounts
from volery_services.agent.pool.keeper_pool import Pool

Share = tuple[float, int, int]
"""CPUs, bytes of memory and processes. 0 is no limit."""

_DYING_S = 2.0
_SHARED_MEMORY = "/dev/shm"


@dataclass(frozen=True)
class Errand:
    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str]
    timeout_s: float
    output_cap: int = 4096
    ids: rights.Ids | None = None
    walls: rights.Walls | None = None
    limits: Share = (0, 0, 0)
    mounts: Mounts | None = None

    def order(self, marker: str) -> dict[str, object]:
        return {
            "id": marker,
            "program": self.argv[0],
            "argv": list(self.argv),
            "cwd": self.cwd,
            "env": {**self.env, "PWD": self.cwd, MARKER: marker},
            "ids": self.ids,
            "walls": self.walls,
            "mounts": self.mounts,
            "limits": self.limits,
            "output": None,
            "stdin": False,
            "umask": None,
            "exec_cwd": None,
            "leftover_s": 0,
            "output_cap": self.output_cap,
            "deadlines": {"kill_wait_s": 0, "time_limit_s": self.timeout_s},
            "warn_signal": 0,
            "abandon_after_s": 0,
            "dies_with_agent": True,
        }


async def run(pool: Pool, errand: Errand) -> tuple[RankEnd, str]:
    """Its end, and what it wrote."""
    if errand.ids and errand.mounts is None and pool.terms.has_mounts:
        # A package's build runs a user's code, which must not see other users' processes either.
        is_needed = Path(errand.cwd).is_relative_to(_SHARED_MEMORY)
        errand = replace(errand, mounts=[] if is_needed else [(_SHARED_MEMORY, None, [])])
    slot = pool.take()
    try:
        slot.run(errand.order(secrets.token_hex(8)), math.inf)
        end = await pool.see_to_end(slot)
        spools = (slot.folder / name for name in (files.STDOUT, files.STDERR))
        return end, " ".join(p.read_text(errors="replace") for p in spools if p.exists())
    except BaseException:
        slot.send(files.KILL, Cause.STOPPED.value)
        slot.is_reusable = False
        if slot.order:  # The caller may be about to remove what it is writing to.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DYING_S):
                    await pool.see_to_end(slot)
        raise
    finally:
        await pool.release(slot)
