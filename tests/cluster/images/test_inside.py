"""What holds for any job holds inside an image, in each of a node's modes of isolation."""

import urllib.request

import psutil
import pytest

from tests.cluster.agent.isolation.team import ALICE, UNPRIVILEGED
from tests.support.files import complete, lay_out, tree
from tests.support.images import WITH_IMAGES, entry, layer, link
from tests.support.ports import claim_ports
from tests.support.waiting import eventually


def started(site, script, on, **fields):
    """Return a job that has printed something, and the words of that."""
    job = site.submit(script, on, **fields)
    return job, eventually(lambda: site.team.output("alice", job)).split()


def test_a_job_has_its_own_account_and_the_images_files(site, mode):
    script = (
        "id -u; whoami; test -e /usr/bin/python3 || echo own; echo new > /bin/new; cat /bin/new"
    )
    uid = {"plain": 0, "accounts": ALICE, "landlock": UNPRIVILEGED}[mode]
    name = "root" if mode == "plain" else "alice"

    assert site.run(script, mode).split() == [str(uid), name, "own", "new"]
    assert site.run("ls /bin/new 2>/dev/null || echo fresh", mode) == "fresh"


def test_files_secrets_data_sets_parents_and_results(site, mode, tmp_path):
    alice = site.team.users["alice"]
    site.team.cluster.cli("secret", "set", "TOKEN", stdin=b"hush", env=_as_alice(site))
    parent = site.submit("echo inherited > $VOLERY_RESULTS_DIR/p", mode)
    script = """cat in.txt $VOLERY_DATA_NUMBERS/set $VOLERY_PARENTS_DIR/*/*/p > out.txt
        echo $TOKEN | rev; echo $TOKEN; echo kept > $TMPDIR/t; mv $TMPDIR/t $VOLERY_RESULTS_DIR"""
    sent = lay_out(tmp_path / "sent", {"in.txt": "sent, "}) / "in.txt"
    job = site.submit(
        script, mode, send=sent, secrets="TOKEN", after=parent, array="0-0", results="out.txt"
    )

    alice.fetch(complete(alice, job), tmp_path / "got", task=0)

    assert sorted(tree(tmp_path / "got").values()) == [b"kept\n", b"sent, the data setinherited\n"]
    assert site.team.output("alice", job).split() == ["hsuh", "****"]


def test_it_starts_in_a_folder_of_the_node_and_writes_its_output_there(site, mode):
    (folder := site.team.commons / f"start-{mode}").mkdir()
    folder.chmod(0o777)

    site.run("pwd; echo made > file", mode, cwd=folder, output="logs/out")

    assert tree(folder) == {"file": b"made\n", "logs/out": f"{folder}\n".encode()}
    assert "/nowhere: No such file" in site.failure(mode, cwd="/nowhere").reason


def test_a_retry_resumes_from_a_checkpoint_that_a_bare_shell_committed(site, mode):
    script = """cat $VOLERY_CHECKPOINT_DIR/step 2>/dev/null && exit
        echo saved > $VOLERY_CHECKPOINT_DIR/step; volery checkpoint; exit 1"""

    assert site.run(script, mode, retries=1) == "saved"


def test_exit_codes_and_signals_are_the_programs_own(site):
    alice = site.team.users["alice"]
    jobs = [site.submit(it) for it in ("exit 143", "kill -SEGV $$")]
    jobs.append(alice.submit(["nothing"], image=site.shell))

    assert [(it.exit_code, it.reason) for it in map(alice.wait, jobs)] == [
        (143, "exited with code 143"),
        (139, "killed by SIGSEGV"),
        (127, "cannot run nothing: program not found"),
    ]


def test_a_cancel_sends_term_to_the_program_and_leaves_no_stray(site, mode):
    script = """trap 'echo terminated; exit 3' TERM
        setsid sh -c 'trap "" TERM; echo $$; while :; do sleep 1; done' &
        while :; do sleep 0.1 || :; done"""
    alice = site.team.users["alice"]
    job, [stray] = started(site, script, mode, kill_wait="1s")

    alice.cancel(job)

    assert (alice.wait(job).exit_code, psutil.pid_exists(int(stray))) == (3, False)
    assert "terminated" in site.team.output("alice", job)


@pytest.mark.parametrize("on", ["accounts", "plain"])
def test_the_memory_limit_holds(site, on):
    hog = "x=0123456789; while :; do x=$x$x; sleep 0.02; done"

    status = site.team.users["alice"].wait(site.submit(hog, on, memory="64M"))

    assert status.reason.startswith("out of memory")


def test_exec_and_port_forward_reach_the_same_container(site, mode):
    alice, (port, claim) = site.team.users["alice"], claim_ports()
    script = (
        f"mkdir /www; echo page > /www/a; httpd -p 127.0.0.1:{port} -h /www; echo up; sleep 200"
    )
    with claim:
        job, _ = started(site, script, mode)
        done = alice.exec(job, ["cat", "/www/a"]).communicate()
        with alice.port_forward(job, port) as forward:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            page = direct.open(f"http://127.0.0.1:{forward.port}/a").read()
        alice.cancel(job)
        alice.wait(job)

    assert (done.returncode, done.stdout, page) == (0, b"page\n", b"page\n")


def test_a_terminal(site, mode):
    alice = site.team.users["alice"]
    job = site.submit("test -t 0; read word; echo got-$word; tty; : </dev/ptmx", mode, pty=True)

    with alice.attach(job) as terminal:
        terminal.write(b"it\n")
        shown = b"".join(data for _, data in terminal)

    assert (shown.split()[-2:], alice.wait(job).exit_code) == ([b"got-it", b"/dev/console"], 0)


def test_a_services_health_command_sees_its_container_and_an_update_changes_the_image(site):
    alice = site.team.users["alice"]
    second = site.publish("second", layer(entry("version", b"2")))
    script = "touch /ready; cat /version 2>/dev/null || echo 1; exec sleep 200"
    checks = {"health_command": "test -e /ready", "health_interval": "0.2s"}
    job = site.submit(script, service=True, **checks)
    eventually(lambda: alice.endpoints(job))
    first_digest = alice.status(job).image_digest

    alice.update(job, image=second)

    eventually(lambda: "2" in site.team.output("alice", job) and alice.endpoints(job))
    assert alice.status(job).image_digest not in (None, first_digest)
    alice.exec(job, ["rm", "/ready"]).communicate()
    eventually(
        lambda: any("health command exited" in it.reason for it in alice.status(job).attempts)
    )
    alice.cancel(job)


def test_launch_first_starts_processes_in_the_other_ranks_containers(site):
    script = (
        'volery-rsh "$(cut -d" " -f1 $VOLERY_HOSTFILE | tail -1)" "test -e /usr || echo inside"'
    )
    cluster = site.team.cluster
    for name, address in (("m1", "127.0.0.2"), ("m2", "127.0.0.3")):
        flags = ("--address", address, "--label", "mpi=yes")
        site.team.start_node(name, *flags, env={"VOLERY_IMAGES": "true"})

    assert site.run(script, None, nodes=2, launch="first", node=["m1", "m2"]) == "inside"
    for name in ("m1", "m2"):
        cluster[name].stop()


def test_the_images_defaults_apply_as_in_docker(site):
    alice = site.team.users["alice"]
    show = entry("bin/show", b'#!/bin/sh\necho "$@" $COLOUR $PWD $(id -u)\n')
    defaults = {"Entrypoint": ["show", "entry"], "Cmd": ["cmd"], "WorkingDir": "/app", "User": "0"}
    image = site.publish("defaults", layer(show), Env=["COLOUR=red"], **defaults)

    def output(*command, **fields):
        job = alice.submit(command, image=image, require={"node": "accounts"}, **fields)
        return site.team.output("alice", complete(alice, job))

    assert output() == f"entry cmd red /app {ALICE}"
    assert output("own", env={"COLOUR": "blue"}) == f"entry own blue /app {ALICE}"
    assert output(entrypoint="show") == f"red /app {ALICE}"
    assert output("cat", "a", entrypoint="", inputs={"a": b"in scratch"}) == "in scratch"
    assert "no command of its own" in alice.wait(alice.submit(image=site.shell)).reason


@pytest.fixture(scope="module")
def app(site):
    files = [entry(f"app/{name}", b"image ") for name in ("kept", "changed", "gone", "out/old")]
    return site.publish("app", layer(*files), WorkingDir="/app")


def results_of(site, job, folder, **options):
    site.team.users["alice"].fetch(complete(site.team.users["alice"], job), folder, **options)
    return tree(folder)


def test_what_a_task_writes_in_the_workdir_comes_back(site, app, mode, tmp_path):
    script = """echo $PWD > out/new; echo more >> changed; rm gone
        test -e home || { echo home > $HOME/home; cat home > seen; }"""

    assert results_of(site, site.submit(script, mode, image=app), tmp_path) == {
        "out/new": b"/app\n",
        "changed": b"image more\n",
        "home": b"home\n",
        "seen": b"home\n",
    }
    assert site.run("cat changed gone; ls out", mode, image=app) == "image image old"


def test_sent_files_and_named_results_lie_beside_the_workdirs_own(site, app, mode, tmp_path):
    sent = lay_out(tmp_path / "sent", {"in": "sent"}) / "in"
    fields = {"image": app, "send": sent, "results": "both", "output": "log"}
    job = site.submit("cat kept in > both; touch other; pwd", mode, **fields)

    assert results_of(site, job, tmp_path / "got") == {"both": b"image sent", "log": b"/app\n"}


def test_a_workdirs_overlay_syncs_no_disk_and_leaves_no_way_to_the_keepers_files(site, app, mode):
    mounts = site.run("cat /proc/self/mounts; ls -a /dev", mode, image=app)

    assert any(" /app overlay " in it and "volatile" in it for it in mounts.splitlines())
    assert not {".upper", "/dev/.upper"} & set(mounts.split())


def test_each_task_of_an_array_has_the_workdir_afresh(site, app, tmp_path):
    script = "rm gone && echo $VOLERY_TASK_ID >> changed"
    job = site.submit(script, image=app, array="0-19")

    assert sorted(results_of(site, job, tmp_path).values()) == sorted(
        f"image {task}\n".encode() for task in range(20)
    )


def test_a_checkpoint_restores_what_was_written_in_the_workdir(site, app):
    script = """test -e $VOLERY_CHECKPOINT_DIR/step && exec cat changed
        echo more >> changed; touch $VOLERY_CHECKPOINT_DIR/step; volery checkpoint; exit 1"""

    assert site.run(script, image=app, retries=1) == "image more"


@pytest.mark.parametrize("workdir", ["/data", "/tmp/work", "/tmp"])
def test_a_workdir_without_files_is_kept_too(site, workdir, tmp_path):
    image = site.publish(f"empty{workdir}".replace("/", "-"), WorkingDir=workdir)

    assert results_of(site, site.submit("echo x > out", image=image), tmp_path) == {"out": b"x\n"}


def test_a_workdir_that_is_a_link_stays_in_the_image(site, mode, tmp_path):
    files = entry("usr/lib/own"), link("app", "/way/lib"), link("way", "../../usr")
    image = site.publish("linked", layer(*files), WorkingDir="/app")
    job = site.submit("ls > seen", mode, image=image)

    assert results_of(site, job, tmp_path) == {"seen": b"own\nseen\n"}


def test_a_file_is_named_if_the_workdir_cannot_be_kept(site, mode):
    image = site.publish("var", layer(entry("var/out/old")), WorkingDir="/var")
    alice, scripts = site.team.users["alice"], ("echo > out/old", "touch tmp/own; ls out")

    lost, quiet = (site.submit(it, mode, image=image) for it in scripts)

    assert "'/var/out/old' went with its container" in alice.wait(lost).reason
    assert (alice.wait(quiet).reason, site.team.output("alice", quiet)) == (
        "exited with code 0",
        "old",
    )


def test_a_node_whose_scratch_cannot_take_an_overlay_still_runs_images(site, app):
    (base := site.team.commons / "stacked").mkdir()
    for name in ("low", "up", "work", "home"):
        (base / name).mkdir()
    options = f"lowerdir={base}/low,upperdir={base}/up,workdir={base}/work"
    script = f'mount -t overlay overlay -o {options} {base}/home && exec "$@"'
    env = WITH_IMAGES | {"VOLERY_WORK_DIR": str(base / "home")}
    site.team.start_node("stacked", env=env, prefix=("unshare", "-m", "sh", "-c", script, "sh"))
    alice = site.team.users["alice"]

    status = alice.wait(site.submit("cat kept > out/new", "stacked", image=app))

    assert "code 0; '/app/out/new' went with its container" in status.reason
    site.team.cluster["stacked"].stop()


def test_the_cpu_limit_holds(site):
    if not site.team.cluster.node("accounts").limited_by.startswith("cgroup"):
        pytest.skip("needs cgroups")
    script = "timeout 3 sh -c 'while :; do :; done' || :"

    status = site.team.users["alice"].wait(site.submit(script, cpus=0.1))

    assert 0.1 < status.attempts[0].cpu_s < 0.6


def test_a_task_gets_its_own_gpu_and_the_driver_by_the_nodes_cdi_file(site):
    script = """echo $(ls /dev/nvidia*) $CUDA_VISIBLE_DEVICES $DRIVER \
        $(cat /usr/lib/libcuda.so $LD_LIBRARY_PATH/libcuda.so.1); exec sleep 200"""
    jobs, seen = zip(*(started(site, script, "accounts", gpus=1) for _ in range(2)), strict=True)
    for job in jobs:
        site.team.users["alice"].cancel(job)

    assert [" ".join(words) for words in seen] == [
        f"/dev/nvidia{n} 0 550 the driverthe driver" for n in range(2)
    ]
    assert site.run("ls /dev/nvidia* /usr/lib 2>/dev/null || echo none") == "none"


def test_under_one_account_the_container_hides_what_landlock_would(site):
    if "landlock" not in site.team.cluster.services:
        pytest.skip("needs Landlock")
    box, agent = site.team.commons / "box", site.team.cluster["landlock"].process.pid
    (site.team.commons / "way-in").symlink_to(box / "secrets")
    tries = [
        f"cat {box}/secrets/agent.json",
        f"cat /proc/{agent}/root{box}/secrets/agent.json",
        "cat /proc/$PPID/environ",
        "touch $VOLERY_SCRATCH/../order",
        "unshare -rm mount -o remount,rw,bind $VOLERY_SCRATCH/..",
        "touch $VOLERY_SCRATCH/own",
    ]
    script = "\n".join(f"if {it} >/dev/null 2>&1; then echo '{it}'; fi" for it in tries)

    assert site.run(script, "landlock").splitlines() == tries[-1:]
    for folder in (box, box / "secrets", site.team.commons / "way-in"):
        assert "the node hides from jobs" in site.failure("landlock", cwd=folder).reason
    assert "Permission denied" in site.failure("landlock", output=f"{box}/secrets/out").reason


def _as_alice(site):
    return site.team.cluster.as_user("alice")
