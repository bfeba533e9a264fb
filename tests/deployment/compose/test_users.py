"""Two users under Compose's default settings, each with jobs that go for the other's."""

import pytest

from tests.deployment.compose.stack import AGENT_MEMORY
from tests.support.snooping import Scene
from tests.support.waiting import eventually
from volery import Client

pytestmark = pytest.mark.timeout(90, func_only=True)  # A fixture may build the image.


@pytest.fixture(scope="module")
def users(stack):
    def add(name):
        stack.volery("user", "add", name, "--to", file := stack.folder / f"{name}.json")
        return Client(file)

    with add("ann") as ann, add("bob") as bob:
        stack.await_nodes(3)
        yield ann, bob


def shell(stack, user, script, **fields):
    """What each task of a job prints, that must complete."""
    status = user.wait(user.submit(["sh", "-ec", script], **fields))
    assert status.state == "completed", f"{status.reason}\n{stack.output(status.id)}"
    return stack.output(status.id)


def test_each_user_has_an_account_of_their_own_that_cannot_reach_the_agent(stack, users):
    script = """
        whoami
        for file in /etc/volery/agents/agent.json /var/lib/volery/nodes/*/identity /proc/1/environ
        do cat $file && echo read; done 2>/dev/null | grep read || :
    """
    names = {shell(stack, user, script) for user in (stack.client, *users)}

    assert len(names) == 3
    assert all(name.startswith("volery-guest-") and "read" not in name for name in names)


def test_a_job_reaches_no_temporary_file_or_argument_of_another_users(stack, users):
    ann, bob = users
    hers = ann.submit((scene := Scene("/data/scene-is-over")).command, cpus=0.5)
    own = eventually(lambda: stack.output(hers), every_s=0.2).strip()
    in_the_volume = f"$(ls -d /var/lib/volery-jobs/*/keepers/*/tmp/{own.rpartition('/')[2]})"
    by_its_path = stack.compose("exec", "-T", "agent", "sh", "-c", f"echo {in_the_volume}").strip()

    for path in (own, by_its_path):  # The nodes share the volume that her TMPDIR is in.
        assert shell(stack, bob, scene.attempts(path), cpus=0.5, nodes=2) == "done\n" * 2
    everywhere = bob.submit(["sh", "-c", scene.attempts(own)], cpus=0.5, nodes=3)

    assert by_its_path.startswith("/var/lib/volery-jobs/")
    assert "1 taking one user at a time" in bob.why(everywhere).reason
    assert stack.volery("nodes").count("one user at a time, now ann") == 1
    stack.compose("exec", "-T", "agent", "touch", "/data/scene-is-over")
    assert ann.wait(hers).state == bob.wait(everywhere).state == "completed"
    assert stack.output(hers).split()[1:] == scene.undisturbed
    assert stack.output(everywhere) == "done\n" * 3


def test_files_that_one_user_leaves_in_memory_do_not_cost_anothers_job(stack, users):
    ann, bob = users
    size = AGENT_MEMORY * 5 // 10
    leave = f"head -c {size} /dev/zero > /tmp/left; head -c 50M /dev/zero > /dev/shm/left"
    shell(stack, ann, leave, nodes=3)

    use = f"python -c 'b\"x\" * {size}'; head -c 50M /dev/zero > /dev/shm/mine; echo fits"

    assert shell(stack, bob, use, nodes=3, memory="400M", requeues=0) == "fits\n" * 3


def test_a_data_volume_of_the_shared_account_stays_usable_and_new_files_are_their_users(
    stack, users
):
    ann, bob = users
    as_before = "mkdir /data/old; echo 1 > /data/old/file; chmod 600 /data/old/file"
    stack.compose("exec", "-T", "--user=10001:10001", "agent", "sh", "-ec", as_before)
    stack.compose("restart", "agent")
    stack.compose("up", "--wait")

    shell(stack, ann, "echo 2 >> /data/old/file; echo hers | tee /data/old/new > /data/new")
    attempts = "for file in /data/new /data/old/new; do rm -f $file || echo x >> $file || :; done"
    shell(stack, bob, attempts)

    assert shell(stack, ann, "cat /data/old/file /data/new /data/old/new") == "1\n2\nhers\nhers\n"
    assert stack.shell("rm -r /data/old && echo removed") == "removed\n"
