"""The monitor, the probes and the commands, with real processes. Few tests, as each start costs."""

import json
import signal
import sys
import time

import httpx
import pytest

from tests.cluster.dashboard import hurried
from tests.support.monitor import samples
from tests.support.waiting import eventually
from tests.support.web import web_client

HURRIED = (sys.executable, hurried.__file__)
SERVICES = ("scheduler", "detector", "store", "topology", "dashboard")


class Head:
    """All services but the bus, in one process."""

    def __init__(self, cluster, name, port, services=SERVICES):
        self._health, self._page = f"127.0.0.1:{port}", f"127.0.0.1:{port + 1}"
        flags = ("--health", self._health, "--dashboard", self._page)
        self.service = cluster.start(name, "serve", *services, *flags, prefix=HURRIED)

    def metrics(self):
        response = get(f"http://{self._page}/metrics")
        return samples(response.text) if response else {}

    def probe(self, path):
        return probe(self._health, path)


_http = web_client(verify=False, timeout=30)


def get(url):
    try:
        return _http.get(url)
    except httpx.TransportError:
        return None


def probe(address, path):
    if not (response := get(f"http://{address}/{path}")):
        return {}
    report = response.json()
    assert response.status_code == (200 if report["ok"] else 503)
    return report["services"]


def until(look, holds):
    """Return the first result of `look` for which `holds` is true. A failure shows the last one."""
    seen = None

    def look_again():
        nonlocal seen
        return (seen := look()) and holds(seen)

    try:
        eventually(look_again, every_s=0.25)
    except AssertionError:
        pytest.fail(f"last seen: {seen}")
    return seen


def all_ok(services):
    return all(findings["ok"] for findings in services.values())


def none_ok(services):
    return not any(findings["ok"] for findings in services.values())


def heard(follower, subject, since=0, **fields):
    """Wait for an event that `volery events --json` prints, of this time or later."""

    def matches(event):
        is_wanted = event["subject"] == f"volery.event.{subject}" and event["at"] >= since
        return is_wanted and fields.items() <= event.get("alert", event).items()

    def events():
        return (json.loads(line) for line in follower.lines() if line.startswith("{"))

    eventually(lambda: any(map(matches, events())), every_s=0.2)


def test_a_cluster_is_monitored_while_alerts_come_and_go(cluster):
    broken = cluster.folder / "broken"
    cluster.configure(output_store_size="1M", node_health_interval=0.5, max_outage=0)
    cluster.start_bus()
    head = Head(cluster, "head", cluster.port + 4)
    follower = cluster.start("events", "events", "--json", "job", "alert")
    health = {"VOLERY_NODE_HEALTH_COMMAND": f"! test -e {broken}"}
    cluster.start_nodes("a", cpus=2, flags=("--resource", "seat=1"), env=health)
    eventually(lambda: "volery: following events" in follower.lines())
    client = cluster.client

    chatty = ["head", "-c", "20000", "/dev/zero"]
    array = client.wait(client.submit(chatty, array="1-50")).id
    heard(follower, f"job.{array}.completed")
    heard(follower, "alert.store_filling.raised", about="output")
    assert b" times, with an efficiency of " in cluster.cli("status", array).stdout

    long = client.submit(["sleep", "600"], resource={"seat": 1})
    cluster.running_on(long)
    misfit = client.submit(["true"], gpus=1)
    heard(follower, "alert.capacity.raised", about="resource:seat")
    heard(follower, "alert.job_fits_no_node.raised", jobs=[misfit])
    assert f"job {misfit} fits no node in service" in cluster.cli("alerts").stdout.decode()
    client.cancel(misfit)
    heard(follower, "alert.job_fits_no_node.cleared")

    broken_at = time.time()
    broken.touch()
    heard(follower, "alert.node_quarantined.raised", nodes=["a"])
    heard(follower, "alert.capacity.cleared", about="resource:seat")
    cluster.kill_node("a")
    heard(follower, "alert.node_failed.raised", broken_at, nodes=["a"])
    heard(follower, "alert.node_quarantined.cleared", broken_at)
    served = (
        *("nodes{failed}", "jobs{completed}", "alerts{node_failed}", "source_up{topology}"),
        *(f"store_limit_bytes{{{store}}}" for store in ("output", "files", "disk")),
    )
    found = until(head.metrics, lambda m: m.get("tasks{queued}") and all(map(m.get, served)))
    assert found["store_limit_bytes{output}"] == 1 << 20

    client.cancel(long)
    (its,) = json.loads(cluster.cli("usage", "--json").stdout)["users"]
    assert (its["jobs"], its["tasks_completed"]) == (3, 50)
    assert its["cpu_s"] > 1
    follower.signal(signal.SIGINT)
    assert follower.process.wait(60) == 0
    assert not any("volery.event.node" in line for line in follower.lines())


@pytest.mark.slow
def test_probes_tell_the_truth_with_no_bus_a_standby_and_a_stalled_loop(cluster):
    first = Head(cluster, "first", cluster.port + 4)
    agent, bus = (f"127.0.0.1:{cluster.port + offset}" for offset in (1, 2))
    cluster.start_node("a", "--health", agent)

    def everyone(path):
        return (its := probe(agent, path)) and (others := first.probe(path)) and its | others

    until(lambda: probe(agent, "readyz"), lambda its: "no bus answers" in its["agent"]["problem"])
    assert none_ok(until(lambda: everyone("readyz"), bool))
    until(lambda: everyone("healthz"), all_ok)

    cluster.start("bus", "serve", "bus", "--health", bus)
    until(lambda: probe(bus, "readyz"), all_ok)
    led = until(
        lambda: everyone("readyz"),
        lambda s: all_ok(s) and all(s[n].get("leads") for n in SERVICES),
    )
    assert led["scheduler"]["leader"].endswith(f"/{first.service.process.pid}")

    (server,) = cluster["bus"].process.children()
    server.suspend()
    until(lambda: probe(bus, "readyz"), none_ok)
    until(lambda: everyone("readyz"), none_ok)
    time.sleep(hurried.STALL_S)  # A loop that waits for the bus would count as stuck by now.
    until(lambda: everyone("healthz"), all_ok)
    assert "nodes{available}" not in until(first.metrics, lambda m: not m["source_up{scheduler}"])
    server.resume()
    until(lambda: everyone("readyz"), all_ok)

    (cluster.home / "stall").touch()
    for path in ("healthz", "readyz"):
        until(
            lambda path=path: first.probe(path),
            lambda s: (
                "its scheduling loop has been stuck" in (s["scheduler"]["problem"] or "")
                and s["store"]["ok"]
            ),
        )
    until(first.metrics, lambda m: m.get("leader{scheduler}") and m.get("alerts{no_leader}"))
    (cluster.home / "stall").unlink()
    until(lambda: first.probe("healthz"), all_ok)

    second = Head(cluster, "second", cluster.port + 6, ("detector", "dashboard"))

    def both():
        return {"first": first.probe("readyz"), "second": second.probe("readyz")}

    def one_stands_by(heads):
        detectors = [services.get("detector", {}) for services in heads.values()]
        is_ready = all(it.get("ok") and it["leader"] for it in detectors)
        return is_ready and sorted(it["leads"] for it in detectors) == [False, True]

    until(both, one_stands_by)
    until(second.metrics, lambda m: m.get("leader{scheduler}") == 1)
    first.service.kill()
    until(lambda: second.probe("readyz"), lambda s: all_ok(s) and s["detector"]["leads"])
    gone = {"alerts{no_leader}": 3, "leader{scheduler}": 0, "source_up{scheduler}": 0}
    until(second.metrics, lambda found: gone.items() <= found.items())
