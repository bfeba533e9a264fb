"""Real keepers, under an agent that dies at an awkward moment."""

import asyncio
import math
import os

import pytest

from volery.messages.protocol import Cause
from volery_services.agent.isolation.cgroups import Cgroups
from volery_services.agent.isolation.tenancy import IsolationSettings, WorkFolders
from volery_services.agent.keeper import protocol
from volery_services.agent.pool import helper_commands, strays
from volery_services.agent.pool.keeper_pool import KeeperPool


def pool_in(folder):
    return KeeperPool(folder / "keepers", WorkFolders(folder, IsolationSettings()), Cgroups())


def command(*argv):
    return helper_commands.launch_spec(list(argv), "/", {"PATH": os.defpath}, 60)


@pytest.mark.parametrize("keeper_has_left", [True, False])
async def test_a_spec_that_never_ran_does_not_inherit_the_last_ones_success(
    tmp_path, keeper_has_left
):
    pool = pool_in(tmp_path)
    (keeper := pool.take()).run(command("true"), math.inf)
    assert (await pool.wait_for_end(keeper)).exit_code == 0
    (second := command("true")).cgroup = keeper.cgroup
    await pool.release(keeper)
    (keeper.folder / protocol.SPEC).write_bytes(second.encode())
    while keeper_has_left and not (keeper.folder / protocol.END).exists():
        keeper.disconnect()
        await asyncio.sleep(0.01)

    [inherited] = (successor := pool_in(tmp_path)).find_inherited()

    assert (await successor.wait_for_end(inherited)).cause is Cause.RETURNED
    await successor.release(inherited)
    await pool.close()


async def test_a_successor_finds_a_ranks_processes_even_without_their_marker(tmp_path):
    pool = pool_in(tmp_path)
    spec = command("sleep", "200")
    spec.dies_with_agent, spec.env = False, {}
    (keeper := pool.take()).run(spec, math.inf)
    pid = (await keeper.next_status())["pid"]
    keeper.close()

    [inherited] = (successor := pool_in(tmp_path)).find_inherited()
    found = strays.processes_of([inherited])

    inherited.send(protocol.KILL, Cause.STOPPED.value)
    assert (await successor.wait_for_end(inherited)).cause is Cause.STOPPED
    assert [process.pid for process in found[inherited]] == [pid]
    await successor.release(inherited)


async def test_an_empty_program_name_fails_the_task_and_not_its_keeper(tmp_path):
    pool = pool_in(tmp_path)
    (keeper := pool.take()).run(command(""), math.inf)

    assert (await pool.wait_for_end(keeper)).cause is Cause.UNSTARTABLE
    await pool.release(keeper)
    await pool.close()


@pytest.mark.parametrize(
    ("program", "cwd", "code", "detail"),
    [
        ("no-such", "/", 127, "cannot run no-such: program not found"),
        ("true", "/no/such", 126, "cannot start in /no/such: No such file or directory"),
    ],
)
async def test_a_missing_program_is_told_from_a_missing_folder(
    tmp_path, program, cwd, code, detail
):
    (spec := command(program)).cwd = cwd
    end, _ = await helper_commands.run(pool := pool_in(tmp_path), spec)

    assert (end.cause, end.exit_code, end.detail) == (Cause.UNSTARTABLE, code, detail)
    await pool.close()
