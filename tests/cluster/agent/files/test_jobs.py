"""Jobs with files, packages and results, on a real cluster."""

import json
import os
import random

import pytest

from tests.support.files import complete, lay_out, refusal, shell, stored, tree, write_wheel
from tests.support.waiting import eventually
from volery import VoleryError

RESULTS = "$VOLERY_RESULTS_DIR"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def noise(size, seed):
    return random.Random(seed).randbytes(size)


def test_each_task_has_its_own_copy_of_what_its_node_fetched_once(shared, here):
    data = noise(1_100_000, "copies")
    lay_out(here, {"in/data": data, "in/log": "sent\n", "in/a.tmp": "", ".voleryignore": "*.tmp"})
    before = set(shared.home.glob("nodes/*/cache/*/"))
    script = f"echo {{}} >> in/log; mv in/* {RESULTS}"

    job = complete(shared.client, shell(shared.client, script, send="in", array="0-9"))
    fetched = shared.client.fetch(job, "out")

    assert (fetched.tasks, fetched.files) == (10, 20)
    for task in range(10):
        assert tree(here / f"out/{task}") == {"data": data, "log": b"sent\n%d\n" % task}
    nodes = {attempt.nodes[0] for attempt in shared.client.status(job).attempts}
    cached = [tree(new) for new in set(shared.home.glob("nodes/*/cache/*/")) - before]
    cached = [files for files in cached if "listing" not in files]
    assert cached == [{"in/data": data, "in/log": b"sent\n"}] * len(nodes)


def test_only_what_has_changed_is_sent_again(shared, here):
    lay_out(here, {"data": noise(5_000_000, "again"), "a.py": "1"})

    def bytes_sent():
        sent = [0]

        def note(doing, done, _total):
            sent.append(done * (doing == "sending"))

        complete(shared.client, shared.client.submit(["true"], send=".", progress=note))
        return max(sent)

    assert bytes_sent() > 5_000_000
    written = stored(shared, "VOLERY_PARCELS").last_seq
    assert bytes_sent() == 0
    assert stored(shared, "VOLERY_PARCELS").last_seq == written
    lay_out(here, {"a.py": "2"})
    assert 0 < bytes_sent() < 1000


def test_a_long_list_of_lines_goes_through_the_store(shared, here):
    entries = [f"line {number:>100} of é" for number in range(200_000)]
    (here / "list").write_text("\n".join(entries))
    command = ["sh", "-c", 'echo "$0|$VOLERY_ENTRY"; [ $VOLERY_TASK_ID != 100000 ]', "{}"]
    gate = shared.client.submit(["true"], require={"no": "node"})

    job = shared.client.submit(command, each_line=here / "list", after_any=gate)
    shared.client.cancel(job, tasks="1-99999,100001-199998")
    shared.client.cancel(gate)
    status = shared.client.wait(job)

    expected = "".join(f"{entries[n]}|{entries[n]}\n" for n in (0, 100_000, 199_999))
    assert shared.output(job).decode() == expected
    assert [(t.task, t.entry) for t in status.failures[0].first] == [(100_000, entries[100_000])]


def test_packages_are_installed_once_and_a_task_cannot_add_to_them(shared, here):
    write_wheel(here / "wheels", "tool", "def main(): print('tool', __file__)")
    lay_out(here, {"requirements.txt": "--no-index\n--find-links wheels\ntool==1.0\n"})
    write_wheel(here / "wheels", "extra", "")
    fields = {"send": ".", "requirements": "requirements.txt", "near": "a", "max_running": 2}
    script = """
        tool
        python -c "import tool, volery.messages.spec; tool.main()"
        python -c "import extra" && exit 1
        pip --version | grep -q "^pip "
        pip download --quiet --no-index --find-links wheels --dest "$TMPDIR" extra
        pip install --quiet --user --no-input --no-index "$TMPDIR"/extra-*.whl tool
        python -c "import extra, sys; assert extra.__file__.startswith(sys.prefix)"
    """

    job = complete(shared.client, shell(shared.client, script, array="0-2", **fields))

    lines = shared.output(job).decode().splitlines()
    assert (len(lines), len(set(lines))) == (6, 1)
    assert lines[0].startswith(f"tool {shared.home}/nodes/a/cache/")


def test_a_failed_install_fails_the_job_with_the_installers_words(shared, here):
    lay_out(here, {"requirements.txt": "--no-index\nabsent-package\n"})

    status = shared.client.wait(shared.client.submit(["true"], requirements="requirements.txt"))

    assert status.state == "failed"
    assert "packages could not be installed" in status.reason
    assert "absent-package was not found" in status.reason


def test_large_results_that_were_stored_at_once_come_back_intact(shared, here):
    script = f"seq {{}} 3 900000 > {RESULTS}/numbers"

    job = complete(shared.client, shell(shared.client, script, array="1-3", ranks=2))
    shared.client.fetch(job, "out")

    for task in (1, 2, 3):
        numbers = b"".join(b"%d\n" % number for number in range(task, 900_001, 3))
        assert tree(here / f"out/{task}") == {"numbers": numbers, "numbers.rank-1": numbers}


def test_dependants_read_their_parents_results(shared):
    client = shared.client
    squares = shell(client, f"echo $(({{}} * {{}})) > {RESULTS}/n", array="1-4")
    plain = shell(client, f"echo plain > {RESULTS}/n")
    show = "cd $VOLERY_PARENTS_DIR; echo */*/n $(cat */*/n)"
    reduce = shell(client, show, after=[squares, plain])
    each = shell(client, show, array="2-3", after_each=squares)
    every = shell(client, show, array="0-1", after=plain)

    files = " ".join(f"{squares}/{task}/n" for task in range(1, 5))
    expected = f"{files} {plain}/0/n 1 4 9 16 plain"
    assert sorted(shared.output(complete(client, reduce)).decode().split()) == sorted(
        expected.split()
    )
    assert shared.output(complete(client, each)).decode() == f"{squares}/2/n 4\n{squares}/3/n 9\n"
    assert shared.output(complete(client, every)).decode() == f"{plain}/0/n plain\n" * 2


def test_the_ranks_of_a_task_share_a_folder_and_lose_no_file(shared, here):
    script = f"cd {RESULTS}; mkdir d; echo $VOLERY_RANK | tee same d/own-$VOLERY_RANK"

    shared.client.fetch(complete(shared.client, shell(shared.client, script, ranks=2)), "out")

    assert tree(here / "out") == {
        "same": b"0\n",
        "same.rank-1": b"1\n",
        "d/own-0": b"0\n",
        "d/own-1": b"1\n",
    }


def test_no_link_leads_a_node_or_a_fetch_outside(shared, here):
    client, outside = shared.client, lay_out(here / "outside", {"x": "secret"})
    linking = shell(client, f"ln -s {outside} {RESULTS}/d; ln -s {outside}/x {RESULTS}/f")
    through_file = shell(client, f"echo new > {RESULTS}/f")
    through_folder = shell(client, f"mkdir {RESULTS}/d; echo new | tee {RESULTS}/a {RESULTS}/d/x")
    replacing = shell(client, f"rmdir {RESULTS}; ln -s {outside} {RESULTS}")

    assert client.fetch(complete(client, linking), "out").outward_links == 2
    client.fetch(complete(client, through_file), "out")
    with pytest.raises(VoleryError, match="out/d is in the way"):
        client.fetch(complete(client, through_folder), "out")

    assert tree(here / "out") == {"d": str(outside), "f": b"new\n"}
    assert "replaced by a link" in client.wait(replacing).reason
    assert tree(outside) == {"x": b"secret"}


def test_results_over_the_quota_are_refused_unread_and_wait_if_the_task_succeeded(shared):
    client = shared.client
    good, bad = (shell(client, f"truncate -s 5T {RESULTS}/huge; exit {code}") for code in (0, 3))

    status = client.wait(bad)
    assert (status.state, status.reason[:23]) == ("failed", "exited with code 3; its")
    assert "no room for 5 TiB more" in status.reason
    eventually(lambda: "5 TiB of results wait for room" in client.status(good).reason)
    client.cancel(good)


def test_discarded_results_fail_a_dependant_but_hold_back_no_others(shared, here):
    client = shared.client
    job = shell(client, f"echo > {RESULTS}/n; [ {{}}$VOLERY_ATTEMPT != 11 ]", array="0-1")
    client.wait(job)
    client.discard(job)
    client.retry(job)

    fetched = client.fetch(complete(client, job), "out")

    assert (fetched.tasks, fetched.gone, tree(here / "out")) == (1, 1, {"1/n": b"\n"})
    assert "were discarded" in client.wait(shell(client, "true", after=job)).reason


def test_a_run_that_cannot_write_here_saves_its_results_elsewhere(shared, here):
    command = ("run", "--", "sh", "-c", f"echo 1 > {RESULTS}/n")

    ran = shared.cli(*command, cwd="/proc", env={"TMPDIR": str(here)})

    (folder,) = here.iterdir()
    assert (ran.returncode, tree(folder)) == (0, {"n": b"1\n"})
    assert f"results are in {folder}" in ran.stderr.decode()


@pytest.mark.slow
def test_many_results_and_much_output_come_in_pages(shared, here):
    script = f"printf %3900s {{}} | tee {RESULTS}/n; echo {{}} >&2"
    job = complete(shared.client, shell(shared.client, script, array="0-299:2"))

    shared.client.fetch(job, "out")

    tasks = range(0, 300, 2)
    assert tree(here / "out") == {f"{task}/n": b"%3900d" % task for task in tasks}
    assert shared.output(job) == b"".join(b"%3900d" % task for task in tasks)
    assert shared.output(job, "stderr", follow=True) == b"".join(b"%d\n" % task for task in tasks)


def test_the_commands_fetch_and_discard_results(shared, here):
    script = f"echo {{}} > {RESULTS}/n; exit {{}}"
    ran = shared.cli("run", "--array", "0-1", "--", "sh", "-c", script, cwd=here)
    job = shared.client.jobs(limit=1)[0].id
    assert ran.returncode == 1
    assert tree(here / f"volery-results-{job}") == {"0/n": b"0\n", "1/n": b"1\n"}

    one = shared.cli("fetch", job, "--task", 1, "--to", "one", "--json", cwd=here)
    assert json.loads(one.stdout).items() >= {"folder": "one", "files": 1, "size": 2}.items()
    assert tree(here / "one") == {"1/n": b"1\n"}

    shared.client.discard(job)
    gone = shared.cli("fetch", job, "--to", "gone", cwd=here)
    assert (gone.returncode, gone.stdout) == (1, b"")
    assert b"were discarded" in gone.stderr
    assert "has no task 2" in refusal(shared.client.fetch, job, "gone", task=2).message
    assert not os.path.exists("gone")
