"""Output and results outlast another user, an outage, a quota and a full disk."""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.checkpoints import latest_checkpoint
from tests.support.cluster import VOLERY
from tests.support.files import complete, refusal, shell, tree
from tests.support.waiting import eventually
from volery import Client, limits

RESULTS = "$VOLERY_RESULTS_DIR"
UNSTORABLE = f"""
    cd {RESULTS}; truncate -s 1T huge; name=$(printf '%250s' | tr ' ' '\\1')
    for _ in $(seq 12); do mkdir $name; cd $name; done; truncate -s 1T $(seq 1000)
"""
"""A script that leaves results whose names are over the limit, so that no quota would help."""


def start(cluster, *users, separately=False, **settings):
    """Start the services, `separately` if the test stops one, and return a client for each user."""
    cluster.configure(**settings)
    if separately:
        cluster.start_control_plane()
    else:
        cluster.start_control_plane_as_one()
    cluster.start_nodes("a")
    return [cluster.client, *(Client(cluster.add_user(name), timeout_s=90) for name in users)]


def noise(size, name):
    return f"head -c {size} /dev/urandom > {RESULTS}/{name}"


def output(client, job):
    return b"".join(chunk.data for chunk in client.logs(job))


def fetched(client, job, tmp_path):
    client.fetch(job, folder := tmp_path / f"fetched-{job}")
    return {name: len(data) for name, data in tree(folder).items()}


def reason_with(client, job, words):
    return eventually(lambda: words in (reason := client.status(job).reason) and reason)


def test_one_users_flood_of_output_costs_only_their_own(cluster):
    admin, bob = start(cluster, "bob", output_store_size="4M")
    quiet = complete(bob, shell(bob, "seq 1000"))

    flood = complete(admin, shell(admin, "head -c 2000000 /dev/zero", array="1-10"))

    eventually(lambda: sum(its.output_bytes for its in admin.storage()) <= 4 * limits.MIB)
    assert output(bob, quiet) == "".join(f"{n}\n" for n in range(1, 1001)).encode()
    assert [chunk.missing_bytes for chunk in admin.logs(flood, task=1)] == [2_000_000]
    assert cluster.output(flood, task=10) == bytes(2_000_000)
    logs = cluster.cli("logs", flood)
    assert (logs.returncode, b"output is missing" in logs.stderr) == (1, True)


@pytest.mark.slow
def test_a_third_users_result_is_stored_at_the_cost_of_the_one_who_has_most(cluster, tmp_path):
    admin, bob, eve = start(cluster, "bob", "eve", file_store_size="6M", file_quota="4M")
    admins = [complete(admin, shell(admin, noise("1200K", "r"))) for _ in range(3)]
    bobs = [complete(bob, shell(bob, noise("1100K", "r"))) for _ in range(2)]

    eves = complete(eve, shell(eve, noise("1000K", "r")))

    assert fetched(eve, eves, tmp_path) == {"r": 1000 << 10}
    assert [fetched(bob, job, tmp_path) for job in bobs] == [{"r": 1100 << 10}] * 2
    assert [fetched(admin, job, tmp_path) for job in admins[1:]] == [{"r": 1200 << 10}] * 2
    assert "make room" in refusal(admin.fetch, admins[0], tmp_path / "gone").message


@pytest.mark.slow
def test_results_over_the_quota_wait_on_the_node_until_it_is_raised(cluster, tmp_path):
    _, bob = start(cluster, "bob")
    assert cluster.cli("user", "set", "bob", "--limit", "storage=1M").returncode == 0
    job = shell(bob, f"{noise('3M', 'big')}; {noise('1K', 'small')}")

    reason = reason_with(bob, job, "3 MiB of results wait for room")
    assert "an admin can raise your `storage` limit" in reason
    assert fetched(bob, job, tmp_path) == {"small": 1024}
    assert "discard" not in reason
    partial = cluster.cli("fetch", job, "--to", tmp_path / "partial", env=cluster.as_user("bob"))
    assert b"results wait for room" in partial.stderr
    complete(bob, shell(bob, "true"))  # The node has one CPU.

    cluster["a"].kill()
    cluster["a"].start()
    cluster.cli("user", "set", "bob", "--limit", "storage=10M")

    assert fetched(bob, complete(bob, job), tmp_path) == {"small": 1024, "big": 3 << 20}
    assert len(bob.status(job).attempts) == 1
    [own] = json.loads(cluster.cli("usage", "--json", env=cluster.as_user("bob")).stdout)["storage"]
    assert (own["quota_bytes"], own["files_bytes"] >> 20) == (10 << 20, 3)
    row = cluster.cli("whoami", env=cluster.as_user("bob")).stdout.split()
    assert row[-3:-1] == [b"3MiB", b"10MiB"]
    assert refusal(bob.storage, "someone else").code == "denied"


def set_aside(status):
    return Path(re.search(r"stay on the node in (\S+)", status.reason)[1], "results")


@pytest.mark.slow
def test_results_that_will_not_be_stored_are_set_aside_and_the_small_ones_come_back(
    cluster, tmp_path
):
    [client] = start(cluster, file_quota="1M")
    huge = shell(client, f"{noise('1K', 'small')}; {UNSTORABLE}")
    cancelled = shell(client, noise("2M", "big"))
    reason_with(client, cancelled, "wait for room")

    client.cancel(cancelled)

    assert len(client.read(client.wait(huge).id, "small")) == 1024
    assert client.status(huge).state == "failed"
    assert (set_aside(client.status(huge)) / "huge").stat().st_size == 1 << 40
    assert (set_aside(client.wait(cancelled)) / "big").stat().st_size == 2 << 20


@pytest.mark.slow
def test_a_temporary_cluster_leaves_what_it_could_not_store(tmp_path):
    env = os.environ | {"VOLERY_HOME": str(tmp_path / "none"), "TMPDIR": str(tmp_path)}
    command = [*VOLERY, "run", "--", "sh", "-c", UNSTORABLE]

    done = subprocess.run(command, env=env, cwd=tmp_path, input="", capture_output=True, text=True)

    place = Path(re.search(r"stay on the node in (\S+)", done.stderr)[1])
    assert (done.returncode, [*tmp_path.glob("volery-*/*")]) == (1, [place.parents[2]])
    assert (place / "results/huge").stat().st_size == 1 << 40


def test_with_the_store_away_files_wait_and_the_cpus_are_free(cluster, tmp_path):
    [client] = start(cluster, separately=True)
    complete(client, shell(client, "true"))
    cluster["store"].stop()

    jobs = [shell(client, f"echo {n}; {noise('600K', 'r')}") for n in range(2)]
    short = shell(client, "echo {}", array="1-20")

    for job in jobs:
        reason_with(client, job, "on node a: the store does not answer")
    reason_with(client, short, "20 more have exited")
    assert cluster.node("a").cpus_used == 0
    cluster["store"].start()
    assert [output(client, complete(client, job)) for job in jobs] == [b"0\n", b"1\n"]
    assert fetched(client, jobs[1], tmp_path) == {"r": 600 << 10}
    assert output(client, complete(client, short)).split() == [b"%d" % n for n in range(1, 21)]
    assert {it.attempt for job in (*jobs, short) for it in client.status(job).attempts} == {1}


@pytest.mark.slow
def test_output_past_the_cap_keeps_its_beginning_and_end_and_run_gets_all_of_it(cluster):
    [client] = start(cluster, output_limit="1M")
    whole = subprocess.check_output(["seq", "7000000"])
    head, tail = 7 * limits.MIB // 8, limits.MIB // 8

    chunks = list(client.logs(job := complete(client, shell(client, "seq 7000000"))))
    ran = cluster.cli("run", "--", "seq", "7000000")

    [gap] = [place for place, chunk in enumerate(chunks) if chunk.missing_bytes]
    assert b"".join(chunk.data for chunk in chunks[:gap]) == whole[:head]
    assert b"".join(chunk.data for chunk in chunks[gap + 1 :]) == whole[-tail:]
    assert chunks[gap].missing_bytes == len(whole) - limits.MIB
    assert cluster.cli("logs", job).returncode == 1
    assert (ran.returncode, ran.stderr) == (0, b"")
    assert hashlib.sha256(ran.stdout).digest() == hashlib.sha256(whole).digest()


@pytest.mark.slow
def test_an_attached_job_waits_for_the_store_and_run_fails_if_output_was_dropped(cluster, tmp_path):
    start(cluster, separately=True, output_store_size="1M")
    script = f"echo ready; until [ -e {tmp_path}/go ]; do sleep 0.05; done; head -c 80M /dev/zero"
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*VOLERY, "run", "--", "sh", "-c", script], env=cluster.env, **pipes
    ) as run:
        assert run.stdout.readline() == b"ready\n"
        run.send_signal(signal.SIGSTOP)
        cluster["store"].stop()
        (tmp_path / "go").touch()

        def spooled():
            return sum(it.stat().st_size for it in cluster.home.glob("nodes/a/keepers/*/stdout*"))

        eventually(lambda: spooled() >= 32 * limits.MIB)
        assert cluster.client.status(1).reason == "running on node a"
        assert spooled() < 40 * limits.MIB
        cluster["store"].start()
        cluster.client.wait(1)
        eventually(lambda: cluster.client.storage()[0].output_bytes <= limits.MIB)
        run.send_signal(signal.SIGCONT)
        _, errors = run.communicate(timeout=120)

    assert (run.returncode, b"output is missing" in errors) == (1, True)


@pytest.fixture
def small_disk(cluster):
    (folder := cluster.home / "nodes/a").mkdir(parents=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16M", "tmpfs", folder]).returncode:
        pytest.skip("a small disk needs root")
    yield folder
    subprocess.run(["umount", "-l", folder], check=True)


@pytest.mark.slow
def test_output_resumes_after_a_full_disk_with_the_gap_marked(cluster, small_disk):
    [client] = start(cluster, min_free_disk="1M")
    fill = "cat /dev/zero > $VOLERY_SCRATCH/fill 2> /dev/null || :"
    job = shell(client, f"echo before; {fill}; seq 200000; rm $VOLERY_SCRATCH/fill; echo after")

    chunks = list(client.logs(complete(client, job)))

    kept = b"".join(chunk.data for chunk in chunks if not chunk.missing_bytes)
    missing = sum(chunk.missing_bytes for chunk in chunks)
    assert (kept.startswith(b"before\n"), kept.endswith(b"after\n")) == (True, True)
    assert (
        0
        < missing
        == len(b"before\nafter\n" + subprocess.check_output(["seq", "200000"])) - len(kept)
    )


@pytest.mark.slow
def test_results_that_were_set_aside_go_before_the_node_would_be_full(cluster, small_disk):
    [client] = start(cluster, min_free_disk="3M", file_quota="1M")
    older, newer = (shell(client, f"{noise('6M', 'big')}; exit 1") for _ in range(2))
    first, second = (set_aside(client.wait(job)) for job in (older, newer))

    eventually(lambda: not first.parent.exists())

    assert (second / "big").exists()


@pytest.mark.slow
def test_another_users_passing_use_of_the_disk_costs_no_results(cluster, small_disk, tmp_path):
    admin, bob = start(cluster, "bob", min_free_disk="3M", file_quota="1M")
    aside = set_aside(admin.wait(shell(admin, f"{noise('2M', 'big')}; exit 1")))
    reason_with(admin, waiting := shell(admin, noise("2M", "big")), "wait for room")

    complete(bob, shell(bob, "head -c 7M /dev/zero > $TMPDIR/fill; sleep 5"))

    cluster.cli("user", "defaults", "--limit", "storage=10M")
    assert fetched(admin, complete(admin, waiting), tmp_path) == {"big": 2 << 20}
    assert (aside / "big").exists()


@pytest.mark.slow
def test_a_new_agent_does_not_report_success_for_results_that_were_set_aside(cluster, tmp_path):
    [client] = start(cluster, separately=True)
    script = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done; {UNSTORABLE}"
    cluster.running_on(job := shell(client, script, grace="5m"))
    cluster["scheduler"].stop()
    (tmp_path / "go").touch()
    eventually(lambda: any(cluster.home.glob("nodes/a/unstored/*/results/huge")))

    cluster["a"].kill()
    cluster["a"].start()
    cluster["scheduler"].start()

    assert (status := client.wait(job)).state == "failed"
    assert (set_aside(status) / "huge").exists()


@pytest.mark.slow
def test_an_agent_that_is_stopped_hands_back_a_task_whose_results_wait(cluster):
    cluster.configure(file_quota="1M")
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", flags=["--evict-on-exit"])
    reason_with(cluster.client, job := shell(cluster.client, noise("2M", "big")), "wait for room")

    cluster["a"].stop()

    eventually(lambda: cluster.client.status(job).state == "queued")


@pytest.mark.slow
def test_a_quota_full_of_expendable_files_does_not_thin_out_a_checkpoint(cluster, tmp_path):
    [client] = start(cluster, file_quota="4M")
    (tmp_path / "large").write_bytes(os.urandom(3_300_000))
    (tmp_path / "small").write_text("x")
    complete(client, shell(client, "true", send=[tmp_path / "large"]))
    first = "head -c 300K /dev/urandom > log; $VOLERY_PYTHON -m volery_services checkpoint; exit 1"
    script = f"if [ $VOLERY_ATTEMPT = 1 ]; then {first}; fi; wc -c < log"

    job = shell(client, script, send=[tmp_path / "small"], retries=1)

    assert output(client, complete(client, job)) == b"%d\n" % (300 << 10)


RESUMES = """
import os, pathlib, signal, sys, time
from volery import task
if os.environ["VOLERY_ATTEMPT"] == "1":
    sys.stdout.write("a" * 30_000_000 + "\\n")
    pathlib.Path(os.environ["VOLERY_CHECKPOINT_DIR"], "step").touch()
    task.checkpoint()
    time.sleep(600)
print("end")
"""


@pytest.mark.slow
def test_run_has_all_that_was_printed_before_the_checkpoint_of_a_lost_node(cluster, tmp_path):
    [client] = start(cluster, max_outage=0)  # The work of a lone node would wait for it.
    command = [*VOLERY, "run", "--", sys.executable, "-c", RESUMES]
    with (tmp_path / "out").open("wb") as out:
        run = subprocess.Popen(
            command, env=cluster.env, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=out
        )
    [job] = eventually(lambda: list(client.jobs()))
    eventually(lambda: latest_checkpoint(client, job.id))

    cluster.kill_node("a")
    cluster.start_nodes("b")

    assert run.wait(120) == 0
    assert (tmp_path / "out").read_bytes().split(b"a" * 30_000_000) == [b"", b"\nend\n"]


@pytest.mark.slow
def test_a_slow_reader_of_run_gets_more_than_the_store_could_hold(cluster, tmp_path):
    start(cluster, output_store_size="4M")
    script = f"echo ready; until [ -e {tmp_path}/go ]; do sleep 0.05; done; head -c 12M /dev/zero"
    command = [*VOLERY, "run", "--", "sh", "-c", script]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}

    with subprocess.Popen(command, env=cluster.env, **pipes) as run:
        assert run.stdout.readline() == b"ready\n"
        (tmp_path / "go").touch()
        size = 0
        while block := run.stdout.read(64 << 10):
            size += len(block)
            time.sleep(0.03)

    assert (run.returncode, size) == (0, 12 << 20)
