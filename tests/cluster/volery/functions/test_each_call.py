"""Each call has its own files and random numbers, and finds the modules that it finds here."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support.files import lay_out, tree
from tests.support.waiting import eventually
from volery import AsyncClient, Executor
from volery.transport.home import CLIENT_CREDENTIAL


def a_trial():
    def trial(n):
        from volery import task

        places = [os.environ[f"VOLERY_{name}"] for name in ("CHECKPOINT_DIR", "SCRATCH")]
        for state in (Path(place, "answer") for place in places):
            if state.exists():
                return int(state.read_text())
            state.write_text(str(n))
        task.checkpoint()
        return n

    return trial


def test_no_call_resumes_from_anothers_checkpoint(shared):
    assert shared.client.map(a_trial(), range(40), batch_size=10) == list(range(40))
    with Executor(1, credential=shared.home / CLIENT_CREDENTIAL) as pool:
        assert list(pool.map(a_trial(), range(20))) == list(range(20))


@pytest.mark.parametrize("ending", ["raises", "is killed"])
def test_a_rerun_resumes_the_call_that_was_under_way_and_repeats_no_other(shared, ending):
    def trial(n):
        from volery import task

        state, attempt = (
            Path(os.environ["VOLERY_CHECKPOINT_DIR"], "n"),
            os.environ["VOLERY_ATTEMPT"],
        )
        found = state.read_text() if state.exists() else None
        state.write_text(str(n))
        task.checkpoint()
        if (n, attempt, ending) == (2, "1", "is killed"):
            os.killpg(0, 9)
        assert (n, attempt) != (2, "1")
        return found, attempt

    answers = shared.client.map(trial, range(4), batch_size=4, retries=1)

    assert answers == [(None, "1"), (None, "1"), ("2", "2"), (None, "2")]


@pytest.mark.slow
def test_a_retry_makes_a_failed_call_again_without_a_later_ones_checkpoint(shared):
    def trial(n):
        from volery import task

        assert (n, os.environ["VOLERY_ATTEMPT"]) != (1, "1")
        found = os.listdir(folder := os.environ["VOLERY_CHECKPOINT_DIR"])
        Path(folder, str(n)).touch()
        task.checkpoint()
        return found

    options = {"batch_size": 3, "retries": 1, "return_exceptions": True}
    assert shared.client.map(trial, range(3), **options) == [[], [], []]


def test_a_call_may_remove_its_folders(shared):
    def tidy(n):
        for name in ("CHECKPOINT_DIR", "RESULTS_DIR", "SCRATCH"):
            os.rmdir(os.environ[f"VOLERY_{name}"])
        return n

    assert shared.client.map(tidy, range(2), batch_size=2) == [0, 1]


def test_the_files_that_calls_leave_are_kept_and_the_caller_is_told(shared, tmp_path, caplog):
    def train(n):
        results = os.environ["VOLERY_RESULTS_DIR"]
        assert not os.listdir(results)
        Path(results, "model").write_text(Path(os.environ["VOLERY_SCRATCH"], "sent").read_text())
        Path(f"plot-{n}").touch()
        return int(os.environ["VOLERY_JOB_ID"])

    sent = lay_out(tmp_path, {"sent": "data"}) / "sent"
    job, *_ = shared.client.map(train, range(4), batch_size=2, send=sent)

    assert f"volery fetch {job}" in caplog.text
    shared.client.fetch(job, tmp_path / "out")
    files = {name: data for name, data in tree(tmp_path / "out").items() if "outcomes" not in name}
    assert files == {
        **{f"{n // 2}/call-{n}/model": b"data" for n in range(4)},
        **{f"{n // 2}/plot-{n}": b"" for n in range(4)},
    }


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_shared_generator_does_not_repeat_in_each_batch(shared):
    draw, numpys = random.random, np.random.rand

    pairs = shared.client.map(lambda _: (draw(), numpys()), range(64), batch_size=16)

    assert [len(set(values)) for values in zip(*pairs, strict=True)] == [64, 64]


KINDS = [random.Random, np.random.default_rng, np.random.RandomState]


@pytest.mark.slow
def test_a_generator_in_the_function_does_not_repeat_and_the_caller_is_told(shared):
    def two_rounds():
        generators = [kind(0) for kind in KINDS]
        with pytest.warns(RuntimeWarning, match="each batch gets one with a new seed"):
            rounds = [
                shared.client.map(
                    lambda _: [g.random() for g in generators], range(4), batch_size=2
                )
                for _ in range(2)
            ]
        return np.ravel(rounds).tolist()

    values = two_rounds()

    assert len(set(values)) == 24
    assert two_rounds() == values


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_generator_in_an_executors_calls_does_not_repeat(shared):
    rng = np.random.default_rng(0)
    with Executor(credential=shared.home / CLIENT_CREDENTIAL) as pool:
        futures = [pool.submit(lambda given: given.random(), rng) for _ in range(6)]
        values = [*pool.map(lambda _: rng.random(), range(6)), *(it.result() for it in futures)]

    assert len(set(values)) == 12


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_calls_own_generator_gives_the_numbers_that_it_gives_here(shared):
    def own():
        return [kind(seed) for kind in KINDS for seed in range(3)]

    assert shared.client.map(lambda it: it.random(), own()) == [it.random() for it in own()]


PROJECT = {
    "src/main.py": """
import os, sys, volery, tools
def call(n):
    import lazy
    return tools.double(n) + lazy.OFFSET + eval(os.environ.get("CHECK", "0"))
with volery.Executor(**eval(sys.argv[1])) as pool:
    print(pool.submit(call, 1).result())
""",
    "src/tools/__init__.py": "from tools.inner.maths import double",
    "src/tools/inner/maths.py": "import constants\ndef double(n): return constants.TWO * n",
    "src/tools/table.txt": "100",
    "src/lazy.py": "OFFSET = 10",
    "lib/constants.py": "TWO = 2",
    "data.csv": "",
}


def run_main(shared, project, options):
    command = [sys.executable, "src/main.py", repr(options)]
    env = shared.env | {"PYTHONPATH": "lib"}
    return subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"send": "."}, {"send": "data.csv"}, {"cwd": "/"}])
def test_modules_are_found_with_their_data_wherever_the_job_starts(shared, tmp_path, options):
    check = "int(open(tools.__path__[0] + '/table.txt').read())"
    done = run_main(shared, lay_out(tmp_path, PROJECT), options | {"env": {"CHECK": check}})

    assert (done.stdout, done.stderr) == ("112\n", "")


@pytest.mark.parametrize("change", ["rm -r src lib", "echo TWO = 3 > lib/constants.py"])
def test_a_node_that_lacks_a_module_or_has_another_version_gets_ours(shared, tmp_path, change):
    lay_out(tmp_path, PROJECT)
    wait = "until [ -e go ]; do sleep 0.05; done"
    gate = shared.client.submit(["sh", "-c", f"{wait}; {change}"], cwd=tmp_path)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(run_main, shared, tmp_path, {"after": gate, "name": change})
        eventually(lambda: running.done() or change in (job.name for job in shared.client.jobs()))
        (tmp_path / "go").touch()

    assert (running.result().stdout, running.result().stderr) == ("12\n", "")


@pytest.mark.slow
def test_the_caller_is_told_of_a_generator_that_a_module_seeds(shared, tmp_path):
    seeding = {"src/lazy.py": "import random\nOFFSET, rng = 10, random.Random(0)"}

    done = run_main(
        shared,
        lay_out(tmp_path, PROJECT | seeding | {"lib/constants.py": "import lazy; TWO = 2"}),
        {},
    )

    assert "if lazy.rng has a fixed seed" in done.stderr


@pytest.mark.slow
def test_the_caller_is_told_of_a_setting_that_tasks_will_not_see(shared, tmp_path):
    main = PROJECT["src/main.py"].replace(
        "with volery", "sys.modules['constants'].TWO = 3\nwith volery"
    )

    done = run_main(shared, lay_out(tmp_path, PROJECT | {"src/main.py": main}), {})

    assert "constants.TWO differs here from its source" in done.stderr


async def test_an_item_is_pickled_as_soon_as_it_is_yielded(shared):
    def settings():
        reused = {}
        for reused["rate"] in range(3):
            yield reused

    assert shared.client.map(lambda it: it["rate"], settings()) == [0, 1, 2]
    async with AsyncClient(shared.home / CLIENT_CREDENTIAL, timeout_s=90) as client:
        assert await client.map(lambda it: it["rate"], settings()) == [0, 1, 2]
