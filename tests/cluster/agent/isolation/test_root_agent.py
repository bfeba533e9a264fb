"""A root agent runs each user's jobs as another account, and all that jobs use still works."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cluster.agent.isolation.team import ALICE, COMMIT, HER_GROUP
from tests.support.cluster import VOLERY
from tests.support.files import complete, lay_out, tree, write_wheel
from tests.support.waiting import eventually
from volery_services.agent.isolation import findings
from volery_services.agent.isolation.tenancy import IsolationSettings

FIRST_GUEST = 2_000_000_000
WHO = 'echo $(id -u) $(id -G) $USER $HOME; grep -E "^(Uid|CapPrm)" /proc/$$/status'


@pytest.fixture
def secret(team, request):
    """A file that only root and root's group can read, in a folder that all can enter."""
    (path := team.commons / request.node.originalname).write_text("secret")
    path.chmod(0o660)
    yield path
    assert path.read_text() == "secret"
    assert (path.stat().st_uid, path.stat().st_mode & 0o777) == (0, 0o660)


def test_jobs_are_their_owners_until_the_cluster_is_a_teams(team):
    assert team.uid_while_alone == "0"
    assert team.run("admin", "id -u") == str(FIRST_GUEST)
    assert team.cluster.node("a").isolation == "accounts"


def test_a_job_has_its_users_account_and_no_way_back(team):
    assert team.run("alice", WHO).split() == [
        *map(str, (ALICE, ALICE, HER_GROUP, "alice", "/home/alice")),
        *("Uid:", *[str(ALICE)] * 4, "CapPrm:", "0" * 16),
    ]


def test_a_user_with_no_account_is_the_same_guest_on_every_node(team):
    [(uid, groups)] = {tuple(team.run("bob", "id -u; id -G", on=node).split()) for node in "ab"}

    assert int(uid) > FIRST_GUEST
    assert groups == uid


def test_a_job_is_refused_rather_than_run_as_root(team):
    status = team.users["eve"].wait(team.submit("eve", "true"))

    assert status.state == "failed"
    assert "its account root is one of the system's" in status.reason


def test_a_job_reaches_neither_the_agent_nor_another_users_job(team):
    script = "cd $VOLERY_SCRATCH; echo mine > file; echo $$ $PWD; exec sleep 200"
    hers = team.submit("alice", script, on="b")
    pid, scratch = eventually(lambda: team.output("alice", hers)).split()
    agent, folder = team.cluster["b"].process.pid, Path(scratch).parent
    paths = [
        *(team.home_of_b / name for name in ("agent.json", "nodes/b/identity")),
        *(f"/proc/{process}/environ" for process in (agent, pid)),
        *(folder / name for name in ("scratch/file", "stdout", "order")),
    ]
    tries = [
        *(f"test -w {folder / name}" for name in ("task", "socket", ".", "results")),
        "mv $VOLERY_RESULTS_DIR $VOLERY_SCRATCH/moved",
        *(f"kill -0 {target}" for target in (agent, pid, "$PPID")),
    ]

    assert team.what_works("bob", tries, paths, on="b") == []
    assert set(team.what_works("alice", tries, paths, on="b")) == {
        *(f"cat /proc/{pid}/environ", f"cat {scratch}/file", f"kill -0 {pid}"),
        *(f"test -w {folder / name}" for name in ("task", "results")),
    }
    team.users["alice"].cancel(hers)


def test_scratch_starts_empty_and_is_cleared_without_following_links(team, secret):
    script = f"""
    cd $VOLERY_SCRATCH; test -z "$(ls -A)"; test $(stat -c %a:%u .) = 700:$(id -u); pwd
    mkdir -p a/b; ln -s {secret} a/file; ln -s {secret.parent} a/b/folder; chmod 0 a; chmod 777 .
    """
    job = complete(team.users["bob"], team.submit("bob", script, array="1-4", max_running=1))

    scratch = Path(team.cluster.output(job, task=4).decode().strip())
    eventually(lambda: not list(scratch.glob("*")))


def test_files_packages_and_results_travel(team, tmp_path, monkeypatch, secret):
    monkeypatch.chdir(tmp_path)
    write_wheel(tmp_path / "wheels", "tool", "def main():\n    print('from the package')\n")
    lay_out(tmp_path, {"requirements.txt": "--no-index\n--find-links wheels\ntool\n", "in": "in "})
    script = f"tool >> in; cp in $VOLERY_RESULTS_DIR; ln -s {secret} $VOLERY_RESULTS_DIR/link"
    parent = team.submit("bob", script, send=".", requirements="requirements.txt")
    complete(team.users["bob"], parent)

    team.users["bob"].fetch(parent, tmp_path / "out")

    assert tree(tmp_path / "out") == {"in": b"in from the package\n", "link": str(secret)}
    script = f"cat $VOLERY_PARENTS_DIR/{parent}/0/in"
    for fields in ({}, {"array": "0-0"}):
        assert team.run("bob", script, after=[parent], **fields) == "in from the package"


def test_what_a_job_puts_in_its_cache_is_not_read_by_the_agent(team, tmp_path):
    (requirements := tmp_path / "requirements.txt").write_text("--no-index\n")
    spoil = "cd $(echo $PATH | cut -d: -f2)/..; chmod u+w .; rm -f pyvenv.cfg; mkfifo pyvenv.cfg"
    team.run("alice", spoil, requirements=requirements)

    assert team.run("alice", "python -c 'print(1)'", requirements=requirements) == "1"


@pytest.mark.parametrize("on_a_share", [False, True])
def test_checkpoints_outlast_an_attempt(team, on_a_share):
    script = f"cd $VOLERY_CHECKPOINT_DIR; echo $VOLERY_ATTEMPT >> n; {COMMIT}; grep 2 n; cat n"
    place = {"checkpoint_dir": team.commons} if on_a_share else {}

    assert team.run("alice", script, retries=1, **place).split() == ["2", "1", "2"]


def test_paths_that_a_job_names_are_used_with_its_rights(team, secret):
    (link := team.commons / "link").symlink_to(secret)
    (closed := team.commons / "closed").mkdir(0o700)
    for fields in ({"output": str(link)}, {"cwd": str(closed)}):
        status = team.users["bob"].wait(team.submit("bob", "echo hello", **fields))
        assert status.reason.endswith("Permission denied")
    job = team.submit("bob", COMMIT, checkpoint_dir=closed)
    assert team.users["bob"].wait(job).state == "failed"
    assert not os.listdir(closed)

    team.run("alice", "echo hello > /dev/stdout", output=str(output := team.commons / "output"))
    assert (output.read_text(), output.stat().st_uid) == ("hello\n", ALICE)


def test_a_job_starts_in_the_submitters_folder_only_if_it_may_enter(team, monkeypatch):
    (folder := team.commons / "hers").mkdir(0o700)
    os.chown(folder, ALICE, ALICE)
    monkeypatch.chdir(folder)

    assert team.run("alice", "pwd") == str(folder)
    assert team.run("bob", "pwd").endswith("/scratch")


def test_a_script_and_a_missing_program_behave_as_ever(team):
    bob = team.users["bob"]

    assert team.output("bob", complete(bob, bob.submit(script="echo hi > /dev/stderr"))) == "hi"
    assert int(team.run("bob", "grep SigIgn /proc/$$/status").split()[1], 16) & 0x7FFFFFFF == 0
    assert bob.wait(bob.submit(["no-such-program"])).exit_code == 127


def test_python_calls_run_as_the_user(team):
    assert team.users["alice"].map(lambda _: os.getuid(), [0]) == [ALICE]


def test_a_replicas_health_command_has_its_account(team):
    check = f"id -u > {team.commons}/checker"
    job = team.submit("alice", "sleep 200", service=True, health_command=check)

    eventually(lambda: [path for path in team.commons.glob("checker") if path.read_text()])
    assert (team.commons / "checker").stat().st_uid == ALICE
    team.users["alice"].cancel(job)


def test_a_gangs_ranks_find_each_other(team):
    script = '$VOLERY_PYTHON -c "import volery.task as t; print(len(t.gang().peers))"'

    assert team.run("bob", f"test -s $VOLERY_HOSTFILE; {script}", on=None, nodes=2) == "2\n2"


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpirun_runs_even_for_a_guest(team):
    said = team.run("admin", "mpirun -n 2 id -u", on=None, nodes=2, launch="first")

    assert said.split() == [str(FIRST_GUEST)] * 2


def test_an_overrun_fails_the_job_and_a_tiny_limit_does_not(team):
    status = team.users["bob"].wait(
        team.submit("bob", "head -c 200M /dev/zero | tail | sleep 200", memory="40M")
    )

    assert status.state == "failed"
    assert "out of memory: its peak was " in status.reason
    assert team.run("bob", "echo fits", memory="1K") == "fits"


def test_a_credential_that_any_account_can_read_is_pointed_out(team, secret):
    isolation, exposed = IsolationSettings("submitter", work_dir=team.commons), Path("/etc/passwd")

    finding = findings.check_accounts(isolation, [secret, exposed])

    assert finding.is_fault
    assert finding.advice.startswith(f"any account can read {exposed}")


def test_a_joined_agent_that_cannot_switch_accounts_does_not_start(team):
    joined = {"VOLERY_CREDENTIALS": str(team.cluster.add_node("shut").parent)}
    env = joined | {"VOLERY_RUN_AS": "auto", "VOLERY_WORK_DIR": str(team.cluster.home)}

    done = team.cluster.cli("serve", "agent", env=env)

    assert done.returncode
    assert b"other accounts cannot enter" in done.stderr


def test_a_nodes_own_credential_starts_no_node_of_another_name(team):
    env = {"VOLERY_CREDENTIALS": str(team.cluster.add_node("own").parent)}

    done = team.cluster.cli("serve", "agent", "--name", "other", env=env)

    assert b"--name: this credential is node own's" in done.stderr


def test_a_restarted_agent_carries_on_with_the_jobs_rights(team):
    go = team.commons / "go"
    script = f"echo up; until [ -e {go} ]; do sleep 0.1; done; {COMMIT}; id -u > ../results/uid"
    job = team.submit("alice", f"cd $VOLERY_SCRATCH; {script}", on="b", grace="2m")
    eventually(lambda: team.output("alice", job))

    team.cluster["b"].stop()
    team.cluster["b"].start()
    team.cluster["b"].wait_for_log("adopted a rank")
    go.touch()

    assert len(team.users["alice"].wait(job).attempts) == 1
    team.users["alice"].fetch(job, fetched := team.cluster.folder / "fetched")
    assert tree(fetched) == {"uid": b"%d\n" % ALICE}


def test_scripts_input_output_files_and_results_have_the_jobs_rights(team):
    (folder := team.commons / "alices").mkdir()
    texts = {"job.sh": 'echo $0 > /dev/stdout; wait; cat "$(dirname "$0")/job.pl" | wc -l'}
    texts["job.pl"] = "#!/usr/bin/perl\nprint wait, ' ', (stat $0)[4];\n"
    for path in (folder, *lay_out(folder, texts).iterdir()):
        os.chown(path, ALICE, ALICE)
    alice = team.users["alice"]
    for name, text in texts.items():
        where = {"script_path": name, "submit_dir": str(folder), "output": f"logs/{name}"}
        complete(alice, alice.submit(script=text, umask=0o077, **where))

    assert tree(folder / "logs") == {"job.sh": b"job.sh\n2\n", "job.pl": b"-1 %d" % ALICE}
    log = (folder / "logs/job.sh").stat()
    assert (log.st_uid, log.st_mode & 0o777) == (ALICE, 0o600)

    script = "cat /dev/stdin > kept; echo > closed; chmod 0 closed"
    command = [*VOLERY, "run", "--send", "job.sh", "--", "sh", "-c", script]
    env = team.cluster.env | team.cluster.as_user("bob")
    done = subprocess.run(command, input=b"piped", env=env, cwd=folder, capture_output=True)

    assert [tree(it) for it in folder.glob("volery-results-*")] == [{"kept": b"piped"}]
    assert done.returncode == 0
    assert b"closed (1 B) was not stored: permission denied" in done.stderr


def test_a_job_gets_its_inputs_its_secret_and_its_parents_ends(team):
    assert team.with_inputs_a_secret_and_a_parent("bob", "a") == ["one", "two", "*" * 9, "1"]
