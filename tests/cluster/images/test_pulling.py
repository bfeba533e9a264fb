"""Where images come from, who may use them, and what a bad one can do."""

import os
import shutil
import tarfile

import pytest

from tests.cluster.agent.isolation.team import ALICE
from tests.cluster.images.conftest import CACHE_BYTES, LOGIN
from tests.support import images
from tests.support.files import complete
from tests.support.images import OTHER, OWN, Layout, entry, layer, link
from tests.support.waiting import eventually


def test_an_array_pulls_once_and_later_jobs_prefer_the_node_that_has_the_image(site):
    image, alice = site.publish("once", layer(entry("once"))), site.team.users["alice"]
    before = site.public.requests("GET /v2/once/blobs/")

    site.run("true", "accounts", image=image, array="1-12")
    nodes = {site.run("echo $VOLERY_NODE", None, image=image) for _ in range(6)}
    status = alice.wait(site.submit("true", image=image))

    assert nodes == {"accounts"}
    assert site.public.requests("GET /v2/once/blobs/") - before == 3  # Two layers and its settings.
    before = site.public.requests("GET /v2/once/")
    assert site.run("ls /once", image=f"{image}@{status.image_digest}") == "/once"
    assert site.public.requests("GET /v2/once/") == before
    assert site.team.users["bob"].status(status.id).image is None


def test_an_index_gives_the_nodes_platform_and_is_what_the_job_pins(site):
    built = [
        site.layout.image(it, images.busybox(), layer(entry("for", it.encode())), architecture=it)
        for it in (OTHER, OWN)
    ]
    index = site.layout.index("both", *built)
    for name in (site.public.push(site.layout, "both", "both"), site.layout.name("both")):
        job = complete(alice := site.team.users["alice"], site.submit("cat /for", image=name))

        assert (site.team.output("alice", job), alice.status(job).image_digest) == (
            OWN,
            index["digest"],
        )


@pytest.mark.parametrize("option", ["--format=v2s2", "--dest-compress-format=zstd"])
def test_other_formats_run(site, option):
    tag = option.rpartition("=")[2]
    site.layout.image(tag, images.busybox(), layer(entry("kind", tag.encode())))

    assert (
        site.run("cat /kind", image=site.private.push(site.layout, tag, tag, option), **login(site))
        == tag
    )


def login(site, user="alice", value=LOGIN):
    as_user = site.team.cluster.as_user(user)
    site.team.cluster.cli("secret", "set", "REGISTRY", stdin=value.encode(), env=as_user)
    return {"image_secret": "REGISTRY"}


def test_a_missing_image_fails_a_whole_array_at_once_despite_its_retries(site):
    status = site.failure(image=f"{site.public.host}/denied:401", array="1-5000", retries=3)

    assert f"image {site.public.host}/denied:401: it does not exist" in status.reason
    assert status.tasks["failed"] == 5000
    assert {it.attempt for it in status.attempts} == {1}


def test_the_wrong_architecture_is_named(site):
    site.layout.index("listed", site.layout.image("alien", layer(), architecture=OTHER))
    for tag in ("alien", "listed"):
        reason = site.failure(image=site.public.push(site.layout, tag, tag), retries=3).reason

        assert f"it is for linux/{OTHER}, and the node is linux/{OWN}" in reason


def test_a_private_image_opens_only_to_a_users_own_login(site, mode):
    site.layout.image("secret", images.busybox(), layer(entry("plans", b"the plans")))
    image, alice = site.private.push(site.layout, "secret", "secret"), site.team.users["alice"]
    job = site.submit("cat /plans; env; find $TMPDIR", mode, image=image, **login(site))
    output = site.team.output("alice", complete(alice, job))
    pinned = f"{image}@{alice.status(job).image_digest}"
    wrong = login(site, "bob", "alice:guess")

    assert output.startswith("the plans")
    assert "give --image-secret" in site.failure(mode, "bob", image=pinned).reason
    assert "refused the login" in site.failure(mode, "bob", image=pinned, **wrong).reason
    logs = [it.log.read_text() for it in site.team.cluster.services.values()]
    assert not any(word in text for text in (output, *logs) for word in ("sesame", "auth.json"))


def test_the_agents_own_logins_are_never_used(site):
    site.layout.image("ambient", images.busybox())
    image = site.private.push(site.layout, "ambient", "ambient")
    (home := site.team.commons / "ambient").mkdir()
    (file := home / ".docker/config.json").parent.mkdir()
    file.write_text(images.auth_file(site.private.host, LOGIN))
    env = {"HOME": str(home), "REGISTRY_AUTH_FILE": str(file), "DOCKER_CONFIG": str(file.parent)}
    site.team.start_node("logged-in", env=env | images.WITH_IMAGES | {"VOLERY_RUN_AS": "agent"})

    assert "give --image-secret" in site.failure("logged-in", image=image).reason
    site.team.cluster["logged-in"].stop()


def test_plain_http_beyond_loopback_takes_a_setting_of_the_node(site):
    host = f"LOCALHOST:{site.public.port}"  # It leads to loopback, but is not literally that.
    env = images.WITH_IMAGES | {"VOLERY_INSECURE_REGISTRIES": f"other.example,{host}"}
    site.team.start_node("lax", env=env)

    assert "`insecure_registries`" in site.failure(image=f"{host}/shell").reason
    assert site.run("echo pulled", "lax", image=f"{host}/shell") == "pulled"
    site.team.cluster["lax"].stop()


def test_a_layout_is_read_with_its_users_rights(site):
    hers = Layout(site.team.commons / "hers")
    digest = hers.image("only", images.busybox(), layer(entry("hers")))["digest"]
    hers.folder.chmod(0o700)
    os.chown(hers.folder, ALICE, ALICE)

    assert site.run("ls /hers", image=f"oci:{hers.folder}") == "/hers"
    for name in (hers.name("only"), f"oci:{hers.folder}@{digest}"):
        assert "Permission denied" in site.failure(user="bob", image=name).reason
    assert "the tags in that directory are: only" in site.failure(image=hers.name("other")).reason


def test_no_layer_writes_outside_its_folder(site, mode):
    (outside := site.team.commons / f"outside-{mode}").mkdir()
    outside.chmod(0o777)
    (victim := outside / "victim").write_text("untouched")
    victim.chmod(0o666)
    escapes = [
        [entry(f"{'../' * 12}{outside}/dots"), entry(f"{outside}/absolute")],
        [link("way", str(outside)), entry("way/through"), entry("way/.wh.victim")],
        [link("hard", f"{'../' * 12}{victim}", tarfile.LNKTYPE), entry("hard", b"changed")],
        [link(".", str(outside)), entry("through-the-root")],
        [link("etc/passwd", str(victim)), link("etc/hosts", f"/oldroot{outside}/hosts")],
        [link("tmp", f"/oldroot{outside}/made"), link(".volery", str(outside))],
    ]
    jobs = []
    for number, entries in enumerate(escapes):
        site.layout.image(tag := f"escape-{mode}-{number}", images.busybox(), layer(*entries))
        jobs.append(site.submit("true", mode, image=site.layout.name(tag)))

    ends = [site.team.users["alice"].wait(job) for job in jobs]

    assert (list(outside.iterdir()), victim.read_text()) == ([victim], "untouched")
    assert (ends[0].state, {len(it.attempts) for it in ends}) == ("completed", {1})


@pytest.mark.parametrize("kind", ["zeros", "files", "folders"])
def test_a_layer_that_expands_past_the_cache_is_refused_before_it_is_unpacked(site, kind):
    entries = {
        "zeros": [entry("zeros", bytes(CACHE_BYTES))],
        "files": [entry(f"f{n}", b"x") for n in range(9000)],
        "folders": [entry(f"{n}/{'d/' * 1000}f") for n in range(9)],
    }[kind]
    site.layout.image(kind, data := layer(*entries))

    reason = site.failure(image=site.layout.name(kind)).reason

    assert len(data) < CACHE_BYTES / 50
    assert "take over 32 MiB; an admin can raise the node's `cache_size`" in reason


def test_the_cache_drops_old_images_to_stay_within_its_bound(site):
    cache = site.team.cluster.home / "nodes/plain/cache"
    for number in range(3):
        big = layer(entry(f"big{number}", bytes(CACHE_BYTES // 3)))
        site.run("true", "plain", image=site.publish(f"big{number}", big))

    assert sorted(path.name for path in cache.glob("*/root/big*")) == ["big1", "big2"]


def test_a_pull_waits_while_images_in_use_fill_the_cache(site):
    cache, alice = site.team.cluster.home / "nodes/plain/cache", site.team.users["alice"]
    first, second = (
        site.publish(name, layer(entry(name, bytes(CACHE_BYTES // 2))))
        for name in ("half1", "half2")
    )
    holder = site.submit("echo up; sleep 200", "plain", image=first, cpus=0.1)
    eventually(lambda: site.team.output("alice", holder))

    waiter = site.submit("true", "plain", image=second, cpus=0.1, requeues=0)
    cause = "other tasks leave less of the node's `cache_size` of 32 MiB"
    eventually(lambda: cause in alice.status(waiter).reason)
    gang = site.submit("true", "plain", image=second, cpus=0.1, ranks=2, requeues=0)

    assert cause in alice.wait(gang).reason
    assert [path.name for path in cache.glob("*/root/half*")] == ["half1"]
    assert site.public.requests("GET /v2/half2/blobs/") == 6  # Once for each job.
    alice.cancel(holder)
    complete(alice, waiter)
    assert [path.name for path in cache.glob("*/root/half*")] == ["half2"]


def test_two_pulls_that_fit_only_singly_take_turns(site):
    names = [
        site.publish(name, layer(entry(name, bytes(CACHE_BYTES // 2))))
        for name in ("turn1", "turn2")
    ]
    cache, alice = site.team.cluster.home / "nodes/plain/cache", site.team.users["alice"]

    jobs = [site.submit("echo up; sleep 200", "plain", image=it, cpus=0.1) for it in names]

    while jobs:
        [job] = eventually(lambda: [it for it in jobs if site.team.output("alice", it)])
        assert len(list(cache.glob("*/root/turn*"))) == 1
        alice.cancel(job)
        jobs.remove(job)


def test_why_and_doctor_say_what_a_node_lacks(site):
    cluster, alice = site.team.cluster, site.team.users["alice"]
    env = images.WITH_IMAGES | {"PATH": str(tools := site.team.commons / "tools")}
    tools.mkdir()
    for name in ("skopeo", "bwrap", "unshare", "sh", "mount", "mkdir"):
        (tools / name).symlink_to(shutil.which(name))
    site.team.start_node("bare", "--gpus", 1, env=env)
    site.team.start_node(
        "no-cdi", "--gpus", 1, env=images.WITH_IMAGES | {"VOLERY_CDI_DIRS": str(tools)}
    )
    for name in ("bare", "no-cdi"):
        cluster[name].wait_for_log("joined")
    job = site.submit("true", None, node=["bare", "no-cdi"], gpus=1)

    why = cluster.cli("why", job, env=cluster.as_user("alice")).stdout.decode()
    doctor = cluster.cli("doctor", env=env).stdout.decode()

    assert "that cannot run images, as umoci is not installed" in why
    assert "that cannot pass GPUs into images, as no CDI file describes GPU 0" in why
    assert "jobs cannot run in images, as umoci is not installed" in doctor
    alice.cancel(job)
    for name in ("bare", "no-cdi"):
        cluster[name].stop()
