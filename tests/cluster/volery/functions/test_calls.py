"""Tests Python calls on a real cluster. The functions are local, so they are pickled by value."""

import asyncio
import concurrent.futures
import contextlib
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest

from tests.support.waiting import eventually
from volery import AsyncClient, Executor, VoleryError
from volery.functions import batching, formats, jobs
from volery.transport.home import CLIENT_CREDENTIAL


@pytest.fixture
def credential(shared):
    return shared.home / CLIENT_CREDENTIAL


def job_named(cluster, name):
    return eventually(lambda: [job.id for job in cluster.client.jobs() if job.name == name])[0]


def test_map_gives_results_in_order_from_a_few_tasks(shared):
    offset = 5
    found = shared.client.map(
        lambda n: (n + offset, os.environ["VOLERY_TASK_ID"]), iter(range(900)), batch_size=300
    )

    assert found == [(n + 5, str(n // 300)) for n in range(900)]
    assert shared.client.map(abs, []) == []


def test_large_items_are_spread_over_several_jobs(shared, monkeypatch):
    monkeypatch.setattr(batching, "JOB_BYTES", 1_500_000)
    items = [os.urandom(1_000_000) for _ in range(2)]
    found = shared.client.map(lambda data: (data, os.environ["VOLERY_JOB_ID"]), items)

    assert [data for data, _ in found] == items
    assert len({job for _, job in found}) == 2


def test_an_exception_comes_back_with_its_traceback_and_stops_the_other_calls(shared):
    class PickyError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    def picky(seconds):
        time.sleep(seconds)
        try:
            return {}["key"]
        except KeyError as error:
            raise PickyError("no", "good") from error

    with pytest.raises(PickyError, match="no good") as raised:
        shared.client.map(picky, [1000, 0])

    shown = "".join(traceback.format_exception(raised.value))
    assert 'return {}["key"]' in shown
    assert 'raise PickyError("no", "good") from error' in shown
    assert f"Raised in task 1 of job {job_named(shared, 'picky')}" in shown


@pytest.mark.parametrize("kind", [TimeoutError, concurrent.futures.CancelledError, StopIteration])
def test_exceptions_that_asyncio_treats_specially_keep_their_traceback(shared, kind):
    def raiser(_):
        raise kind("from afar")

    with pytest.raises(VoleryError if kind is StopIteration else kind) as raised:
        shared.client.map(raiser, [0])

    assert 'raise kind("from afar")' in "".join(traceback.format_exception(raised.value))


def test_items_and_lines_are_read_in_the_callers_thread(shared):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        assert shared.client.map(sum, database.execute("select 1, 2")) == [3]
        lines = (n for n in range(20_000) if database.execute("select 1"))
        shared.client.cancel(shared.client.submit(["true"], each_line=lines, gpus=1))


def test_what_c_code_prints_is_in_the_logs(shared):
    def say(_):
        import ctypes

        ctypes.CDLL(None).puts(b"from C")

    shared.client.map(say, [0], name="from C")

    assert shared.output(job_named(shared, "from C")) == b"from C\n"


def test_a_job_that_does_not_start_is_explained_once(shared, caplog, monkeypatch):
    monkeypatch.setattr(jobs, "_EXPLAIN_AFTER_S", 0)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(shared.client.map, abs, [1], gpus=1, name="stuck")
        try:
            eventually(lambda: "is queued" in caplog.text, timeout_s=30)
        finally:
            shared.client.cancel(job_named(shared, "stuck"))

    assert caplog.text.count("GPU") == 1


def test_whatever_one_call_does_the_rest_of_its_batch_goes_on(shared):
    class Unloadable:
        def __reduce__(self):
            return int, ("nonsense",)

    def fail(error):
        raise error

    causes = {
        "killed by signal 9": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "exited with code 0": lambda: os._exit(0),
        "SystemExit: 3": lambda: sys.exit(3),
        "result cannot be pickled": lambda: threading.Lock(),
        "cannot be unpickled": lambda: Unloadable(),
        "ValueError: <unlocked": lambda: fail(ValueError(threading.Lock())),
    }
    calls = [call for cause in causes.values() for call in (cause, lambda: "fine")]
    found = shared.client.map(lambda call: call(), calls, batch_size=99, return_exceptions=True)

    assert found[1::2] == ["fine"] * len(causes)
    for cause, error in zip(causes, found[::2], strict=True):
        assert (error.code, cause in error.message) == ("failed", True), error


@pytest.mark.parametrize(
    ("items", "options", "cause"),
    [
        ([1, threading.Lock()], {}, "item 1 cannot be pickled"),
        ([1], {"array": "0-3"}, "array: cannot be set"),
        ([1], {"memory": "lots"}, "memory: expected a size"),
        ([1], {"batch_size": 0}, "batch_size"),
        ([1000], {"time": "0.5s"}, "time limit"),
    ],
)
def test_a_map_that_cannot_work_says_why(shared, items, options, cause):
    with pytest.raises(VoleryError, match=cause):
        shared.client.map(time.sleep, items, **options)


def test_a_python_version_mismatch_is_named(shared, monkeypatch):
    ours = formats.PYTHON
    monkeypatch.setattr(formats, "PYTHON", "cpython 3.99")

    with pytest.raises(VoleryError, match=f"version mismatch: .*3.99, and node . runs {ours}"):
        shared.client.map(abs, [1, 2])


def test_a_node_without_the_submitters_python_uses_its_agents(shared, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no such/laptop's/python")

    assert shared.client.map(abs, [-1]) == [1]


def test_with_requirements_calls_run_in_the_jobs_own_environment(shared, tmp_path):
    (requirements := tmp_path / "requirements.txt").write_text("# Nothing, so no index is needed.")
    (found,) = shared.client.map(
        lambda _: (sys.prefix, os.environ["VIRTUAL_ENV"]), [0], requirements=requirements
    )

    assert found[0] == found[1] != sys.prefix


async def test_a_map_that_times_out_or_is_cancelled_cancels_its_job(shared, credential):
    async with AsyncClient(credential) as client:
        with pytest.raises(VoleryError, match="is still"):
            await client.map(time.sleep, [1000], name="late", timeout_s=0.1)
        mapping = asyncio.create_task(client.map(time.sleep, [1000], name="unwanted"))
        unwanted = await asyncio.to_thread(job_named, shared, "unwanted")
        mapping.cancel()
        await asyncio.wait([mapping])

        for job in (job_named(shared, "late"), unwanted):
            assert (await client.wait(job)).state == "cancelled"


@pytest.mark.parametrize(
    "program",
    [
        "with volery.Client() as client: client.map(time.sleep, [1000], name=sys.argv[1])",
        "with volery.Executor(name=sys.argv[1]) as pool: pool.submit(time.sleep, 1000).result()",
        "volery.Executor(name=sys.argv[1]).submit(time.sleep, 1000).result()",
    ],
    ids=["map", "executor", "executor left open"],
)
def test_ctrl_c_cancels_the_jobs(shared, request, program):
    name = request.node.name
    command = [sys.executable, "-c", f"import sys, time, volery\n{program}", name]
    with subprocess.Popen(command, env=shared.env, stderr=subprocess.PIPE) as process:
        job = job_named(shared, name)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().endswith(b"KeyboardInterrupt\n")

    assert shared.client.wait(job).state == "cancelled"


def test_an_executor_batches_short_calls_and_answers_each_future(credential):
    def divide(n, *, by):
        return n / by, os.environ["VOLERY_JOB_ID"]

    lock = threading.Lock()
    with Executor(2, credential=credential) as pool:
        futures = [pool.submit(divide, n, by=2) for n in range(500)]
        by_zero = pool.submit(divide, 1, by=0)
        unpicklable = [pool.submit(id, lock), pool.submit(lambda: lock)]

    assert [future.result()[0] for future in futures] == [n / 2 for n in range(500)]
    assert len({future.result()[1] for future in futures}) < 100
    assert isinstance(by_zero.exception(), ZeroDivisionError)
    assert all("cannot be pickled" in str(future.exception()) for future in unpicklable)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_a_call_takes_its_function_as_it_was_at_submit(credential):
    class Model:
        def get(self):
            return self.rate

    model, futures = Model(), []
    with Executor(1, credential=credential) as pool:
        for model.rate in (1, 2, 3):
            futures.append(pool.submit(model.get))
        assert list(pool.map(pow, [2, 3], [2, 2])) == [4, 9]

    assert [future.result() for future in futures] == [1, 2, 3]


def test_futures_can_be_cancelled_until_they_are_sent_and_then_by_their_job(shared, credential):
    with Executor(1, credential=credential, name="sleeper") as pool:
        sent, unsent, last = (pool.submit(time.sleep, seconds) for seconds in (1000, 1000, 0))
        job = job_named(shared, "sleeper")
        assert (sent.cancel(), unsent.cancel()) == (False, True)
        shared.client.cancel(job)

        assert not concurrent.futures.wait([sent, unsent, last]).not_done
    assert f"job {job} cancelled" in str(sent.exception())
    assert last.result() is None


@pytest.mark.slow
def test_calls_are_rerun_after_their_node_is_lost(cluster):
    def survive(marker):
        if os.environ["VOLERY_ATTEMPT"] == "1":
            Path(marker).write_text(os.environ["VOLERY_NODE"])
            time.sleep(1000)
        return os.environ["VOLERY_NODE"]

    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", "b")
    marker = cluster.folder / "marker"
    with Executor(credential=cluster.home / CLIENT_CREDENTIAL) as pool:
        future = pool.submit(survive, marker)
        cluster.kill_node(lost := eventually(lambda: marker.exists() and marker.read_text()))

    assert {future.result(), lost} == {"a", "b"}
