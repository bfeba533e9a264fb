"""Jobs from submit to result, on a real cluster."""

import asyncio
import os
import platform
import random
import sys

import pytest

from tests.support.waiting import eventually
from volery import AsyncClient, JobSpec, VoleryError


def run(cluster, *command, **fields):
    return cluster.client.wait(cluster.client.submit(command, **fields))


def test_agents_register_what_they_offer(shared):
    node = shared.node("a")

    assert (node.host, node.cpus, node.address) == ("a", 4, "127.0.0.1")
    assert node.memory_bytes > 1 << 20
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    assert node.labels == {"system": "linux", "arch": platform.machine(), "python": python}


def test_output_comes_back_byte_for_byte_on_its_own_stream(shared, tmp_path):
    data = random.Random(1).randbytes(3_000_000)
    (tmp_path / "data").write_bytes(data)
    status = run(shared, "sh", "-c", 'cat "$0"; printf "\\r\\377" >/dev/stderr', f"{tmp_path}/data")

    assert shared.output(status.id) == data
    assert shared.output(status.id, "stderr") == b"\r\xff"


def test_arguments_reach_the_program_as_text(shared):
    words = ["$(echo no)", "a b", "*", "", "{}", "é\n"]
    status = run(shared, "printf", "[%s]", *words)

    assert shared.output(status.id).decode() == "".join(f"[{word}]" for word in words)


def test_a_task_sees_its_own_variables_and_none_of_the_agents(shared):
    status = run(shared, "env", "-0", env={"COLOUR": "red", "VOLERY_RANK": "9"})
    env = dict(pair.split("=", 1) for pair in shared.output(status.id).decode().split("\0")[:-1])

    assert (env["COLOUR"], env["VOLERY_JOB_ID"]) == ("red", str(status.id))
    numbers = [env[f"VOLERY_{name}"] for name in ("TASK_ID", "ATTEMPT", "RANK", "RANKS")]
    assert numbers == ["0", "1", "0", "1"]
    assert env["VOLERY_NODE"] == status.attempts[0].nodes[0]
    assert "VOLERY_HOME" not in env


def test_a_task_inherits_no_descriptor_and_no_ignored_signal(shared):
    status = run(shared, "sh", "-c", "ls /proc/$$/fd; grep -E 'Sig(Ign|Blk)' /proc/self/status")
    *descriptors, _, blocked, _, ignored = shared.output(status.id).split()

    assert descriptors == [b"0", b"1", b"2"]
    assert (int(blocked, 16), int(ignored, 16) & 0x7FFFFFFF) == (0, 0)


def test_each_attempt_finds_its_scratch_folder_empty(shared):
    litter = 'cd "$VOLERY_SCRATCH"; ls -A; mkdir -p a/b; touch .hidden a/b/c; chmod 500 a/b'
    status = run(shared, "sh", "-ec", litter, array="1-40")

    assert (status.state, shared.output(status.id)) == ("completed", b"")


@pytest.mark.parametrize(
    "mischief",
    [
        "for _ in range(1100): os.mkdir('d'); os.chdir('d')",
        "os.rmdir(scratch); os.symlink(sys.argv[1], scratch)",
        "os.symlink(sys.argv[1], 'link'); os.mkdir('shut', 0)",
        "os.chmod(scratch, 0o500)",
        "os.rmdir(scratch)",
    ],
)
def test_whatever_a_task_does_to_its_scratch_harms_nothing_else(shared, tmp_path, mischief):
    (tmp_path / "data").mkdir()
    (tmp_path / "data").chmod(0o555)
    check = "assert os.lstat(scratch).st_mode == 0o40700 and not os.listdir(scratch)"
    prelude = "import os, sys; os.chdir(scratch := os.environ['VOLERY_SCRATCH'])"
    code = "\n".join((prelude, check, mischief))
    status = run(shared, sys.executable, "-c", code, tmp_path, array="1-12", cpus=4)

    assert status.tasks["completed"] == 12
    assert (tmp_path / "data").stat().st_mode == 0o40555


def test_a_job_starts_in_the_submitters_folder_or_else_in_scratch_and_says_so(shared):
    here = run(shared, "pwd", "-P")
    away = run(shared, "sh", "-c", 'test "$PWD" = "$VOLERY_SCRATCH"', submit_dir="/no/such/folder")

    assert (shared.output(here.id).decode().strip(), here.in_scratch) == (os.getcwd(), False)
    assert (away.state, away.in_scratch) == ("completed", True)


@pytest.mark.parametrize(
    ("fields", "code", "reason"),
    [
        ({"command": ["no-such-tool"]}, 127, "cannot run no-such-tool: program not found"),
        ({"command": ["/etc/passwd"]}, 126, "cannot run /etc/passwd: Permission denied"),
        ({"script": "#!/no/python\n"}, 127, "interpreter /no/python: program not found"),
        ({"command": ["true"], "cwd": "/no/where"}, 126, "cannot start in /no/where: No such"),
        (
            {"command": ["true"], "output": "/dev/null/file"},
            126,
            "cannot write to /dev/null/file: Not a",
        ),
        ({"command": ["true", "x" * 200_000]}, 126, "Argument list too long"),
        ({"command": ["sh", "-c", "kill -SEGV $$"]}, 139, "killed by SIGSEGV"),
        ({"command": ["sh", "-c", "kill -KILL 0"]}, 137, "killed by SIGKILL"),
    ],
)
def test_a_failure_has_its_reason(shared, fields, code, reason):
    status = shared.client.wait(shared.client.submit(JobSpec(**fields)))

    assert (status.state, status.exit_code, len(status.attempts)) == ("failed", code, 1)
    assert reason in status.reason


def test_output_can_go_to_a_file_on_the_node(shared, tmp_path):
    (tmp_path / "3.log").write_text("from an earlier job")
    status = run(
        shared, "sh", "-c", "echo {}; echo e >&2", array="3", output=f"{tmp_path}/{{}}.log"
    )

    assert ((tmp_path / "3.log").read_text(), shared.output(status.id)) == ("3\ne\n", b"")


def test_ranks_on_several_nodes_run_at_the_same_time(shared, tmp_path):
    meet = "touch $VOLERY_RANK; until [ -e 0 -a -e 1 ]; do sleep 0.05; done; echo $VOLERY_NODE"
    status = run(shared, "sh", "-c", meet, nodes=2, cwd=str(tmp_path))

    nodes = [shared.output(status.id, rank=rank).decode().strip() for rank in (0, 1)]
    assert nodes == status.hosts
    assert sorted(nodes) == ["a", "b"]


def test_an_arrays_output_comes_in_the_order_of_its_tasks(shared):
    job = shared.client.submit(["sh", "-c", "[ $(({} % 3)) = 0 ] || echo {}"], array="10-60:2")
    followed = shared.output(job, follow=True)

    expected = "".join(f"{index}\n" for index in range(10, 61, 2) if index % 3).encode()
    assert followed == shared.output(job) == expected
    assert shared.output(job, task=14) == b"14\n"
    with pytest.raises(VoleryError, match="has no task 11"):
        shared.output(job, task=11)


def test_output_can_be_read_while_the_job_runs(shared):
    job = shared.client.submit(["sh", "-c", "echo early; sleep 1000"])
    eventually(lambda: shared.output(job) == b"early\n")
    shared.client.cancel(job)

    assert shared.output(job, follow=True) == b"early\n"


def test_each_attempt_has_its_own_output(shared):
    status = run(shared, "sh", "-c", "echo $VOLERY_ATTEMPT; [ $VOLERY_ATTEMPT = 2 ]", retries=1)

    assert status.state == "completed"
    assert len({attempt.nodes[0] for attempt in status.attempts}) == 2
    assert [shared.output(status.id, attempt=n) for n in (None, 1)] == [b"2\n", b"1\n"]
    assert shared.output(status.id, attempt=1, follow=True) == b"1\n2\n"


def test_an_attempt_that_is_asked_for_is_that_of_every_task_or_an_error(shared):
    twice = "echo {} $VOLERY_ATTEMPT; [ $VOLERY_ATTEMPT = 2 ]"
    few = run(shared, "sh", "-c", twice, array="1-5:2", retries=1).id
    many = run(shared, "sh", "-c", twice, array="1-25", retries=1)
    forgotten = set(range(1, 26)) - {attempt.task for attempt in many.attempts}

    assert shared.output(few, attempt=1) == b"1 1\n3 1\n5 1\n"
    with pytest.raises(VoleryError, match="has no attempt 3"):
        shared.output(few, task=1, attempt=3)
    with pytest.raises(VoleryError, match="no longer kept"):
        shared.output(many.id, task=min(forgotten), attempt=1)


def test_output_is_found_behind_thousands_of_silent_tasks(shared):
    status = run(shared, "sh", "-c", "[ {} -lt 2100 ] || echo {}", array="1-2101")

    assert shared.output(status.id) == b"2100\n2101\n"


def test_waiting_can_time_out_and_says_why(shared):
    job = shared.client.submit(["true"], cpus=99)
    with pytest.raises(VoleryError, match=r"still queued: .*2 with under 99 CPUs") as caught:
        shared.client.wait(job, timeout_s=0.1)

    assert caught.value.code == "timeout"
    assert shared.client.cancel(job).state == "cancelled"


async def test_the_async_client_serves_many_callers_at_once(shared):
    async with AsyncClient(shared.home / "client.json") as client:
        jobs = await asyncio.gather(*(client.submit(["echo", str(n)]) for n in range(20)))
        ends = await asyncio.gather(*map(client.wait, jobs))
        printed = [chunk.data for job in jobs async for chunk in client.logs(job)]

    assert {end.state for end in ends} == {"completed"}
    assert printed == [b"%d\n" % n for n in range(20)]
