"""One digest holds for a whole job, and an image that cannot run fails the job without retries."""

import pytest

from tests.support.rights import refused
from volery.messages.image_names import cache_alias
from volery.messages.images import AskImage
from volery.messages.protocol import Cause, RankEnd
from volery.runtime.sealing import unseal
from volery_services.scheduler.lifecycle import images

IMAGE, KEY = "registry.example.com/tool:1", "5" * 64
OLD, NEW = (f"sha256:{digit * 64}" for digit in "01")


def ask(bench, job, task=0, found=None, node=None):
    """Return the digest and the login that the task's node gets."""
    attempt = bench.attempt(job, task)
    request = AskImage(token=attempt.token, rank=0, identity="0" * 16, key=KEY, digest=found)
    reply = images.pin(bench.scheduler.ledger, node or attempt.ranks[0].node, request)
    bench.flush()
    return unseal(KEY, reply.sealed, attempt.token).decode().split("\0")


def refuse(bench, job, task=0):
    end = RankEnd(cause=Cause.BAD_IMAGE, detail="it does not exist")
    bench.tell(job, task, start=None, end=end)


def test_the_first_digest_wins_a_race_and_outlasts_a_failover_and_a_retry(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(image=IMAGE, array="0-1")
    assert [ask(bench, job, task)[0] for task in (0, 1)] == ["", ""]

    assert ask(bench, job, 0, OLD)[0] == OLD
    bench.restart()
    assert ask(bench, job, 1, NEW)[0] == OLD

    bench.end(job, 0, code=1)
    bench.end(job, 1)
    bench.ask("retry", id=job)
    assert ask(bench, job, 0, NEW)[0] == bench.status(job).image_digest == OLD
    assert ask(bench, bench.submit(image=IMAGE), found=NEW)[0] == NEW


def test_a_services_old_replicas_keep_their_digest_through_an_update(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(image=IMAGE, service=True)
    ask(bench, job, found=OLD)

    bench.ask("update", id=job, image=f"{IMAGE}.1")

    assert (ask(bench, job)[0], bench.status(job).image_digest) == (OLD, None)
    bench.obey_stop(job)
    assert ask(bench, job, found=NEW)[0] == NEW


def test_only_the_ranks_node_pins_a_digest_or_gets_the_login(team):
    with refused("not_found", "bob has no secret named LOGIN"):
        team.submit("bob", image=IMAGE, image_secret="LOGIN")
    team.ask("set-secret", "bob", secret="LOGIN", value="bob:hush")
    job = team.submit("bob", image=IMAGE, image_secret="LOGIN")
    [other] = {"a", "b"} - set(team.nodes_of(job))

    with refused("denied"):
        ask(team, job, found=NEW, node=other)
    assert ask(team, job) == ["", "bob:hush"]


@pytest.mark.parametrize("fields", [{"retries": 3}, {"array": "0-99"}, {"service": True}])
def test_an_image_that_has_never_run_fails_the_whole_job(cluster_of, fields):
    bench = cluster_of("a")
    job = bench.submit(image=IMAGE, **fields)

    refuse(bench, job)

    status = bench.status(job)
    assert (status.state, len(status.attempts)) == ("failed", 1)
    assert "it does not exist" in status.reason


def test_an_image_that_goes_missing_later_spares_the_tasks_that_run(cluster_of):
    bench = cluster_of("a", "b")
    job = bench.submit(image=IMAGE, array="0-1", retries=3)
    bench.tell(job, 0)

    refuse(bench, job, 1)

    assert not bench.attempt(job, 0).stopping
    assert bench.status(job).tasks["failed"] == 1


def test_a_node_that_has_the_users_image_is_preferred_to_an_emptier_one(team):
    team.submit(node=["b"])
    team.report("b", cached=[cache_alias("bob", IMAGE)])

    jobs = [team.submit(user, image=IMAGE) for user in ("bob", "eve")]

    assert [team.nodes_of(job) for job in jobs] == [["b"], ["a"]]


def test_a_job_waits_for_a_node_that_can_run_images_and_holds_up_no_other(cluster_of):
    bench = cluster_of("a", features=(), image_problem="umoci is not installed")

    waiting, plain = bench.submit(image=IMAGE), bench.submit()

    assert "cannot run images, as umoci is not installed" in bench.status(waiting).reason
    assert bench.nodes_of(plain) == ["a"]
