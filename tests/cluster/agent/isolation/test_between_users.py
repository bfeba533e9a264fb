"""What one user's job can do to another's, on each kind of node.

Each node that cleans has temporary folders of its own, so nothing of the machine's is removed.
"""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import volery
from tests.cluster.agent.isolation.team import ALICE, UNPRIVILEGED
from tests.support.files import complete, lay_out, shell, tree
from tests.support.snooping import Scene
from tests.support.waiting import eventually
from volery import Client
from volery_services.agent.keeper import landlock

WITHOUT_SYS_ADMIN = ("setpriv", "--bounding-set=-sys_admin")
AS_NOBODY = ("setpriv", f"--reuid={UNPRIVILEGED}", f"--regid={UNPRIVILEGED}", "--clear-groups")
CLEAN = {"VOLERY_CLEAN": "/tmp:/dev/shm", "VOLERY_NODE_HEALTH_INTERVAL": "0.3s"}
HOME, WORK_DIR, HIDE = ({f"VOLERY_{name}": "/mnt"} for name in ("HOME", "WORK_DIR", "HIDE"))
LINKS = "mkdir /media/var; mount -R /var /media/var; mount -t tmpfs tmpfs /var; cd /var"
WITH_LINKS_IN_VAR = ("sh", "-ec", f'{LINKS}; ln -s ../media/var/* .; cd /; exec "$@"', "sh")
KINDS = {
    "host": (WORK_DIR, ()),
    "host-with-defaults": ({"VOLERY_WORK_DIR": "/var/tmp"}, ()),
    "host-with-links": ({"VOLERY_WORK_DIR": "/var/tmp"}, WITH_LINKS_IN_VAR),
    "host-with-landlock": (WORK_DIR | HIDE | HOME, ()),
    "accounts": (WORK_DIR | CLEAN, WITHOUT_SYS_ADMIN),
    "landlock": (HOME | HIDE | CLEAN, AS_NOBODY),
    "uncleaned": (HOME | HIDE, AS_NOBODY),
    "laptop": (HOME, AS_NOBODY),
    "trusting": (HOME | {"VOLERY_TRUST_USERS": "true"}, AS_NOBODY),
}
RAYS_SOCKET = "ray/session_2026-01-01_00-00-00_000000_1234567/sockets/plasma_store"

needs_landlock = pytest.mark.skipif(not landlock.is_available(), reason="needs Landlock")
HOSTS = ["host", "host-with-defaults", pytest.param("host-with-landlock", marks=needs_landlock)]
ISOLATING = ["a", *HOSTS]
CLEANING = ["accounts", pytest.param("landlock", marks=needs_landlock)]


def with_empty_temporary_folders(team):
    """A command prefix. The folders that the test needs are mounted into the new ones."""
    needed = (team.commons, team.cluster.folder, sys.prefix, sys.base_prefix, volery.__file__)
    steps = []
    for top in ("/tmp", "/var/tmp", "/dev/shm", "/media"):
        inside = (path.relative_to(top) for path in map(Path, needed) if path.is_relative_to(top))
        steps += [f"cd {top}", f"mount -t tmpfs tmpfs {top}"]
        for name in {shlex.quote(path.parts[0]) for path in inside}:
            steps += [f"mkdir {top}/{name}", f"mount -cR {name} {top}/{name}"]
    script = "; ".join([*steps, "cd /", 'exec "$@"'])
    return ("unshare", "--mount", "--ipc", "sh", "-ec", script, "sh")


@pytest.fixture(scope="module")
def node(team):
    """Starts the node of a kind when it is first asked for, and returns its name."""
    started = []

    def start(kind):
        if kind == "a" or kind in started:
            return kind
        env, prefix = KINDS[kind]
        (own := team.commons / kind).mkdir(exist_ok=True)
        shutil.copy(team.cluster.home / "agent.json", own)
        if prefix == AS_NOBODY:
            for path in (own, own / "agent.json"):
                os.chown(path, UNPRIVILEGED, UNPRIVILEGED)
        # As on a real node, the node's own folder is not in /tmp.
        move = ("sh", "-ec", f'mount -B {own} /mnt; mount -t tmpfs tmpfs {own}; exec "$@"', "sh")
        prefix = (*with_empty_temporary_folders(team), *move, *prefix)
        team.start_node(kind, env=env, prefix=prefix)
        started.append(kind)
        team.cluster[kind].wait_for_log("joined")
        return kind

    yield start
    for kind in started:
        team.cluster[kind].stop()


def seen_by(team, name, path):
    """The path as the node's agent sees it."""
    return Path(f"/proc/{team.cluster[name].process.pid}/root{path}")


def start_scene(team, on):
    scene = Scene(gate_of(team, on))
    job = team.users["alice"].submit(scene.command, require={"node": on})
    return scene, job, eventually(lambda: team.output("alice", job))


def gate_of(team, name):
    """Node `a` has its work folder in /tmp, so its jobs see the folder that holds it."""
    return team.commons / "gate" if name == "a" else "/media/gate"


def assert_undisturbed(team, name, scene, job):
    seen_by(team, name, gate_of(team, name)).touch()
    said = team.output("alice", complete(team.users["alice"], job))
    assert said.split()[1:] == scene.undisturbed


@pytest.mark.parametrize("kind", ISOLATING)
@pytest.mark.slow
def test_side_by_side_a_job_reaches_no_temporary_file_or_argument_of_anothers(team, node, kind):
    scene, job, own = start_scene(team, node(kind))

    assert team.run("bob", scene.attempts(own), on=kind) == "done"

    assert_undisturbed(team, kind, scene, job)
    assert team.cluster.node(kind).sharing == "any users, side by side"
    for top in ("/tmp", "/dev/shm"):
        assert not seen_by(team, kind, f"{top}/{scene.name}").exists()
    assert team.run("alice", f"ls /tmp/{scene.name} /dev/shm/{scene.name} 2>&- || :", on=kind) == ""


@pytest.mark.parametrize("kind", [*HOSTS, "host-with-links"])
@pytest.mark.slow
def test_var_tmp_is_the_attempts_own(team, node, kind):
    gate = gate_of(team, node(kind)) + "-for-var-tmp"
    script = f"echo hers > /var/tmp/f; echo up; until [ -e {gate} ]; do sleep 0.1; done"
    job = team.submit("alice", f"umask 0; {script}; cat /var/tmp/f", on=kind)
    eventually(lambda: team.output("alice", job))

    assert team.run("bob", "cat /var/tmp/f 2>&- || :; echo his > /var/tmp/f", on=kind) == ""

    seen_by(team, kind, gate).touch()
    assert team.output("alice", complete(team.users["alice"], job)) == "up\nhers"
    assert not seen_by(team, kind, "/var/tmp/f").exists()
    quick = "test ! -e /var/tmp/f; [ $((VOLERY_TASK_ID % 10)) != 0 ] || touch /var/tmp/f"
    complete(team.users["bob"], team.submit("bob", quick, on=kind, array="1-100", cpus=4))


@pytest.mark.slow
def test_trusted_users_are_not_kept_apart_which_shows_that_the_attempts_can_succeed(team, node):
    scene, job, own = start_scene(team, node("trusting"))

    successes = team.run("bob", scene.attempts(own), on="trusting").splitlines()

    assert len(successes) == len(scene.attempts(own).splitlines())
    assert team.cluster.node("trusting").sharing == "trusted users, side by side"
    team.users["alice"].cancel(job)


@pytest.mark.parametrize("kind", CLEANING)
def test_users_take_turns_and_find_nothing_of_each_others(team, node, kind):
    scene, job, own = start_scene(team, node(kind))

    snoop = team.submit("bob", scene.attempts(own), on=kind)

    assert "1 taking one user at a time" in team.users["bob"].why(snoop).reason
    assert team.cluster.node(kind).sharing == "one user at a time, now alice"
    assert_undisturbed(team, kind, scene, job)
    assert team.output("bob", complete(team.users["bob"], snoop)) == "done"


@pytest.mark.parametrize("kind", CLEANING)
@pytest.mark.slow
def test_cleaning_removes_all_that_jobs_left_and_nothing_else(team, node, kind):
    (foreign := seen_by(team, node(kind), "/tmp/the-operators")).write_text("kept")
    (precious := team.commons / f"precious-{kind}").mkdir(0o777)
    script = f"""
        mkdir -p /tmp/a/b /dev/shm/c; echo > /tmp/a/b/file; ln -s {precious} /tmp/link
        chmod 0 /tmp/a/b /tmp/a; ipcmk -M 1M; ipcs -m | grep -c ^0x
    """
    assert team.run("bob", script, on=kind).endswith("\n1")

    later = team.run("bob", "ls -A /tmp /dev/shm; ipcs -m", on=kind).split()

    assert {"a", "c", "link", "1048576"}.isdisjoint(later)
    assert "the-operators" in later
    assert (foreign.read_text(), precious.exists()) == ("kept", True)


@pytest.mark.slow
def test_a_node_whose_jobs_overlap_lets_them_end_once_leftovers_hold_memory(team, node):
    def submit(name, script):
        wait = f"echo up; until [ -e {team.commons}/{name} ]; do sleep 0.1; done"
        job = team.submit("bob", f"{script}; {wait}", on=node("accounts"))
        eventually(lambda: team.output("bob", job))
        return job

    first = submit("first", "head -c 20M /dev/zero > /dev/shm/large")
    second = submit("second", "true")
    (team.commons / "first").touch()
    complete(team.users["bob"], first)

    eventually(lambda: "to free 20 MiB" in (team.cluster.node("accounts").reason or ""))
    assert seen_by(team, "accounts", "/dev/shm/large").exists()
    third = team.submit("bob", "test ! -e /dev/shm/large", on="accounts")
    (team.commons / "second").touch()
    for job in (second, third):
        assert team.users["bob"].wait(job).state == "completed"


@pytest.mark.parametrize(
    ("kind", "place", "results", "waits"),
    [
        ("accounts", "$VOLERY_RESULTS_DIR", [], True),
        ("accounts", ".", ["big"], False),
        pytest.param("landlock", "$VOLERY_RESULTS_DIR", [], False, marks=needs_landlock),
    ],
)
@pytest.mark.slow
def test_results_over_the_quota_keep_no_other_user_off_the_node(
    team, node, kind, place, results, waits
):
    credential = team.cluster.add_user(f"{kind}-{waits}".lower(), "--limit", "storage=1M")
    with Client(credential, timeout_s=90) as client:
        script = f"head -c 2M /dev/urandom > {place}/big"
        job = shell(client, script, require={"node": node(kind)}, cwd="/tmp", results=results)
        eventually(lambda: "room" in client.status(job).reason)

        assert team.run("alice", "echo hers", on=kind) == "hers"

        assert (client.status(job).state == "running") is waits
        client.cancel(job)
        client.wait(job)


@pytest.mark.slow
def test_output_that_the_node_would_clean_away_is_refused(team, node):
    job = team.submit("bob", "echo hello", on=node("accounts"), output="/tmp/log")

    assert "/tmp/log would be deleted" in team.users["bob"].wait(job).reason


@needs_landlock
@pytest.mark.slow
def test_a_job_cannot_spoil_another_users_cached_files(team, node, tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path, {"input": "hers"}))
    hers = {"on": node("landlock"), "send": "input"}
    assert team.run("alice", "cat input", **hers) == "hers"

    team.run(
        "bob", "find /mnt/nodes/*/volery-*/cache/alice -depth -exec chmod 0 {} +", on=hers["on"]
    )

    assert team.run("alice", "cat input", **hers) == "hers"


@pytest.mark.parametrize(
    ("kind", "remedy"),
    [
        ("laptop", "isolate them or set `trust_users`"),
        pytest.param("uncleaned", "set `clean`", marks=needs_landlock),
    ],
)
@pytest.mark.slow
def test_a_node_that_can_protect_nobody_is_the_first_admins_and_deletes_nothing(
    team, node, kind, remedy
):
    job = team.submit("bob", "true", on=node(kind))

    team.run("admin", "echo kept > /tmp/mine", on=kind)

    assert team.run("admin", "cat /tmp/mine", on=kind) == "kept"
    assert remedy in team.users["bob"].why(job).reason
    assert remedy in team.cluster.cli("nodes").stdout.decode()
    team.users["bob"].cancel(job)


@pytest.mark.parametrize("kind", ["laptop", *ISOLATING, *CLEANING])
def test_each_task_has_an_empty_private_tmpdir_that_is_short_enough_for_sockets(team, node, kind):
    bind = "import socket, sys; socket.socket(socket.AF_UNIX).bind(sys.argv[1])"
    script = f"""
        test -z "$(ls -A $TMPDIR)"; test $(stat -c %a:%u $TMPDIR) = 700:$(id -u)
        mkdir -p $(dirname $TMPDIR/{RAYS_SOCKET}); $VOLERY_PYTHON -Sc '{bind}' $TMPDIR/{RAYS_SOCKET}
        test -n "$(find $TMPDIR -type s)"
    """
    quick = 'test -z "$(ls -A $TMPDIR)"; [ $((VOLERY_TASK_ID % 10)) != 0 ] || mktemp'

    for command, array in ((script, "1-3"), (quick, "1-100")):
        job = team.submit("admin", command, on=node(kind), array=array, cpus=4)
        assert team.users["admin"].wait(job).state == "completed"
    assert team.run("admin", "echo $TMPDIR", on=kind, env={"TMPDIR": "/own"}) == "/own"


@pytest.mark.slow
def test_the_ranks_of_a_gang_share_memory_that_is_freed_when_they_end(team):
    script = """
        for top in /tmp /var/tmp /dev/shm; do
            touch $top/rank-$VOLERY_RANK
            until ls $top/rank-0 $top/rank-1; do sleep 0.1; done
        done
    """
    team.run("bob", script, ranks=2)

    mounts = Path(f"/proc/{team.cluster['a'].process.pid}/mounts")
    eventually(lambda: "/attempts/" not in mounts.read_text())
    eventually(lambda: not list(team.commons.glob("volery-*/attempts/*")))


@pytest.mark.slow
def test_a_health_command_sees_its_replicas_temporary_files(team):
    files, seen = "/tmp/ready /dev/shm/ready $TMPDIR/ready", team.commons / "seen-by-check"
    check = f"ls {files} && touch {seen}"
    job = team.submit("bob", f"touch {files}; sleep 200", service=True, health_command=check)

    assert eventually(seen.exists)
    team.users["bob"].cancel(job)


@pytest.mark.parametrize(
    ("kind", "start"),
    [
        ("host-with-defaults", "/var/tmp/project"),
        ("host-with-links", "/var/tmp/through-the-link"),
        ("host-with-links", "/media/var/tmp/by-its-real-path"),
    ],
)
@pytest.mark.slow
def test_a_start_folder_in_var_tmp_is_the_machines(team, node, kind, start):
    folder = lay_out(seen_by(team, node(kind), start), {"input": "x"})
    os.chown(folder, ALICE, ALICE)

    team.run("alice", "cp input output", on=kind, cwd=start)

    assert tree(folder) == {"input": b"x", "output": b"x"}


@pytest.mark.slow
def test_a_start_folder_in_tmp_is_the_machines_and_outlasts_an_emptied_tmpdir(team):
    folder = lay_out(team.commons / "project", {"input": "read"})
    os.chown(folder, ALICE, ALICE)

    team.run("alice", "cp input output; rm -rf $TMPDIR/*", cwd=str(folder))

    assert tree(folder) == {"input": b"read", "output": b"read"}
