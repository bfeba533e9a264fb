"""Flags, variables, locales and packages mean in a job what they mean to its user."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.files import complete, lay_out, refusal, write_wheel
from volery import JobSpec

THREADS = "import numpy, os; print(len(os.listdir('/proc/self/task')))"


@pytest.mark.parametrize(
    "flags",
    [
        "submit --require gpu=a100 --require gpu=h100 -- true",
        "submit --env A=1 --env=A=2 -- true",
        "run --cpus 1 --cpus=2 -- true",
        "submit --array 1 --memory 1G --array 2 -- true",
        "logs 1 --task 1 --task 2",
        "user add zed --limit cpus=1 --limit cpus=2",
        "user add zed --account a --account b",
    ],
)
@pytest.mark.slow
def test_a_flag_with_two_values_is_refused(sh, flags):
    done = sh(f"volery {flags}")

    assert (done.returncode, done.stdout) == (2, "")
    assert " give it once" in done.stderr or "two values" in done.stderr


@pytest.mark.slow
def test_a_flag_may_be_repeated_with_the_same_value_or_in_the_jobs_own_command(sh):
    done = sh("volery run --cpus 1 --cpus 1 --env A=1 --env A=1 echo --cpus 2 --cpus 3")

    assert done.stdout == "--cpus 2 --cpus 3\n"


def test_a_secret_stays_behind_and_one_line_says_so(sh, here):
    lay_out(here, {".env": "KEY=1", "main": ""})
    (here / ".env").chmod(0o600)

    unnamed, named = (
        sh("volery run --send . -- ls -A"),
        sh("volery run --send . --send .env -- stat -c %a .env"),
    )

    assert (unnamed.stdout, unnamed.stderr.count("\n")) == ("main\n", 1)
    assert ".env" in unnamed.stderr
    assert (named.stdout, named.stderr) == ("600\n", "")


def test_thread_pools_follow_the_jobs_cpus_unless_the_user_sets_them(sh):
    say = "-- sh -c 'echo $VOLERY_CPUS $OMP_NUM_THREADS $(nproc)'"

    assert sh(f'volery run -- python3 -c "{THREADS}"').stdout == "1\n"
    assert sh(f"volery run --cpus 2.5 {say}").stdout == "3 3 3\n"
    assert sh(f"volery run --cpus 0.5 --env OMP_NUM_THREADS=7 {say}").stdout == "1 7 7\n"


@pytest.fixture(params=["ascii", "latin-1", "narrow output"])
def other_locale(request, tmp_path):
    if request.param == "ascii":
        return {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    if request.param == "narrow output":
        return {"PYTHONIOENCODING": "ascii"}
    command = ["localedef", "-i", "en_US", "-f", "ISO-8859-1", tmp_path / "en_US.ISO-8859-1"]
    if not shutil.which("localedef") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the sources of the locales")
    return {"LC_ALL": "en_US.ISO-8859-1", "LOCPATH": str(tmp_path)}


@pytest.mark.slow
def test_commands_work_in_any_locale(sh, here, other_locale):
    lay_out(here, {"鳥 é.txt": "text"})
    run = "volery run --name 鳥é --send . -- sh -c 'cp 鳥* é鳥; echo 鳥é'"

    done = sh(f"{run} && volery jobs > /dev/null && volery --help > /dev/null", **other_locale)

    assert (done.returncode, done.stdout) == (0, "鳥é\n")
    assert [path.name for path in here.glob("volery-results-*/*")] == ["é鳥"]
    assert "鳥é" in [
        job["name"] for job in json.loads(sh("volery jobs --json", **other_locale).stdout)
    ]


@pytest.mark.slow
def test_an_edited_spec_is_a_new_job_and_an_unedited_one_is_a_resend(shared, here):
    client = shared.client
    for key in (None, "chosen"):
        spec = client.spec(first := complete(client, client.submit(["echo", "A"], key=key)))
        edited = spec.model_copy(update={"command": ("echo", "B")})
        jobs = [
            client.submit(edited),
            client.submit(JobSpec(**edited.model_dump())),
            client.submit(spec, umask=0o027),
        ]

        assert [shared.output(complete(client, job)) for job in jobs] == [b"B\n", b"B\n", b"A\n"]
        assert len({first, *jobs}) == 4
        assert client.submit(spec) == first
    assert refusal(client.submit, edited, key="chosen").code == "conflict"


@pytest.mark.slow
def test_an_extra_index_is_explained_and_its_remedy_works(sh, here):
    for index, version in (("main", "2.0"), ("extra", "1.0")):
        write_wheel(folder := here / index / "tool", "tool", f"print({version})", version)
        (folder / "index.html").write_text(f'<a href="tool-{version}-py3-none-any.whl">tool</a>')
    indexes = (
        f"--index-url {(here / 'main').as_uri()}\n--extra-index-url {(here / 'extra').as_uri()}\n"
    )
    lay_out(here, {"any.txt": f"{indexes}tool\n", "pinned.txt": f"{indexes}tool==2.0\n"})
    remedy, command = "--env UV_INDEX_STRATEGY=unsafe-best-match", "-- python -c 'import tool'"

    safe = sh(f"volery run --requirements any.txt {command}")
    as_pip = sh(f"volery run --requirements any.txt {remedy} {command}")
    pinned = sh(f"volery run --requirements pinned.txt {command}")

    assert (safe.stdout, remedy in safe.stderr) == ("1.0\n", True)
    assert (as_pip.stdout, as_pip.stderr) == ("2.0\n", "")
    assert pinned.stderr.endswith(f"{remedy}\n")
    assert "--index-strategy" not in pinned.stderr


def test_a_jobs_own_sitecustomize_and_import_path_are_as_they_would_be(sh, here):
    lay_out(here, {"lib/sitecustomize.py": "print('customised')"})
    command = f"-- {sys.executable} -c 'import sys; print(sys.path)'"

    assert sh(f"volery run --env PYTHONPATH=lib {command}").stdout == (
        sh(f"PYTHONPATH=lib env {command}").stdout
    )


@pytest.mark.parametrize(
    ("command", "notice"),
    [
        ("volery submit -- cat <(echo)", "is open only in this process"),
        ("volery submit --array 1 --env SEED={task} -- true", "read $VOLERY_TASK_ID"),
        ("ln -s ../data data; volery submit --send . -- true", "what data leads to is not sent"),
    ],
)
@pytest.mark.slow
def test_what_will_not_reach_the_job_is_named(sh, command, notice):
    assert notice in sh(command).stderr
