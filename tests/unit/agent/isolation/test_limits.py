"""Real keepers hold real processes to their limits, with cgroups and without."""

import asyncio
import contextlib
import math
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.support.processes import is_alive
from volery.limits import MIB
from volery.messages.protocol import Cause
from volery_services.agent.isolation import findings
from volery_services.agent.isolation.tenancy import IsolationSettings, WorkFolders
from volery_services.agent.keeper import protocol
from volery_services.agent.pool import helper_commands
from volery_services.agent.pool.keeper_pool import KeeperPool

MODES = pytest.mark.parametrize("pool", ["auto", "off"], indirect=True)


@pytest.fixture
async def pool(request, tmp_path):
    chosen = getattr(request, "param", "auto")
    groups, finding = findings.check_limits(chosen, claim=True)
    if chosen == "auto" and not groups.version:
        pytest.skip(finding.text)
    yield (
        pool := KeeperPool(tmp_path / "keepers", WorkFolders(tmp_path, IsolationSettings()), groups)
    )
    await pool.close()


def command(script, cpus=0, memory=0, processes=0):
    env = {"PATH": os.defpath, "PY": sys.executable}
    spec = helper_commands.launch_spec(["sh", "-c", script], "/", env, 200)
    spec.limits = (cpus, memory * MIB, processes)
    return spec


def holding(mebibytes, seconds=200):
    return f"$PY -S -c 'import time; held = b\"x\" * ({mebibytes} << 20); time.sleep({seconds})'"


@contextlib.asynccontextmanager
async def running(pool, spec):
    (keeper := pool.take()).run(spec, math.inf)
    try:
        yield keeper
    finally:
        if keeper.pid:
            keeper.send(protocol.KILL, Cause.STOPPED.value)
            await pool.wait_for_end(keeper)
        await pool.release(keeper)


async def until(probe):
    async with asyncio.timeout(100):
        while not (found := probe()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return found


def output_of(keeper):
    path = keeper.folder / protocol.STDOUT
    return path.read_text() if path.exists() else ""


@MODES
@pytest.mark.parametrize(
    "script",
    [
        holding(80),
        f"{holding(30)} & {holding(30)} & setsid {holding(30)} & wait",
        f"{holding(80)}; true",
    ],
    ids=["alone", "together", "under a shell that would succeed"],
)
async def test_an_overrun_ends_as_out_of_memory_with_its_peak(pool, script):
    end, _ = await helper_commands.run(pool, command(script, memory=64))

    assert (end.cause, end.exit_code) == (Cause.OUT_OF_MEMORY, 137)
    assert 60 * MIB < end.peak_memory_bytes < 128 * MIB
    assert end.detail.startswith("out of memory: its peak was ")
    assert end.detail.endswith("its limit is 64 MiB")
    assert (await helper_commands.run(pool, command("true", memory=64)))[0].cause is Cause.EXIT


@MODES
async def test_a_rank_has_its_own_limit_and_not_the_last_ones(pool):
    await helper_commands.run(pool, command("true", memory=32, processes=3))

    for memory in (128, 0):
        end, _ = await helper_commands.run(
            pool, command(f"true | true | {holding(80, 0.3)}", memory=memory)
        )
        assert (end.cause, end.exit_code) == (Cause.EXIT, 0)


@MODES
async def test_a_kill_from_elsewhere_is_not_taken_for_an_overrun(pool):
    end, _ = await helper_commands.run(pool, command("kill -9 $$", memory=64))

    assert (end.cause, end.signal) == (Cause.EXIT, signal.SIGKILL)


@pytest.mark.parametrize("pool", ["off"], indirect=True)
@pytest.mark.parametrize(("memory", "cause"), [(0, Cause.OUT_OF_MEMORY), (500, Cause.NODE_FAULT)])
async def test_a_node_that_runs_short_is_to_blame_if_the_rank_kept_to_its_limit(
    pool, memory, cause
):
    async with running(pool, command("true", memory=memory)) as keeper:
        killed = {"cause": Cause.OUT_OF_MEMORY, "peak_memory_bytes": 100 * MIB}
        end = await pool.end_of(keeper, {"end": killed})

    assert end.cause is cause
    assert end.detail == "out of memory: its peak was 100 MiB when the node ran short"


async def test_files_in_memory_count(pool):
    fill = "import os; f = os.memfd_create(''); [os.write(f, bytes(1 << 20)) for _ in range(200)]"
    end, _ = await helper_commands.run(pool, command(f'$PY -S -c "{fill}"', memory=64))

    assert end.cause is Cause.OUT_OF_MEMORY
    assert end.peak_memory_bytes > 60 * MIB


async def test_a_rank_cannot_start_more_processes_than_its_limit(pool):
    script = "for n in $(seq 30); do sleep 200 & echo started; done"
    end, output = await helper_commands.run(pool, command(script, processes=10))

    assert end.exit_code
    assert 7 <= output.count("started") < 10


async def test_a_rank_is_held_to_its_cpus_and_its_keeper_is_not(pool):
    async with running(pool, command("while :; do :; done", cpus=0.01)) as keeper:
        folder = Path(keeper.cgroup["folders"]["cpu"])

        await until(lambda: "nr_throttled 0\n" not in (folder / "cpu.stat").read_text())
        quota = folder / ("cpu.max" if keeper.cgroup["version"] == 2 else "cpu.cfs_quota_us")
        assert quota.read_text().split()[0] == "1000"
        assert str(keeper.pid) not in (folder / "cgroup.procs").read_text().split()


async def test_what_a_dead_keeper_leaves_is_killed_and_its_cgroups_go(pool):
    async with running(pool, command("exec env -i sh -c 'echo $$; exec sleep 200'")) as keeper:
        stray = int(await until(lambda: output_of(keeper)))
        folders = [*keeper.cgroup["folders"].values(), *keeper.cgroup["outside"]]
        os.kill(keeper.pid, signal.SIGKILL)

        assert (await pool.wait_for_end(keeper)).cause is Cause.LOST
        assert not is_alive(stray)
    await until(lambda: pool.maintain() or not any(map(os.path.exists, folders)))
