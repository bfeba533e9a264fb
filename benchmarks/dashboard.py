"""How soon each view of the page shows, in real Chromium, on a large and busy cluster.

python -m benchmarks.dashboard [--nodes 5000] [--tasks 1000000] [--jobs 2000] [--heartbeat 1]

Each trial is a new browser profile with an empty cache. It is timed by the page's own clock, from
the start of navigation until the frame after the view's data has been drawn.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from playwright.sync_api import Browser

from benchmarks.fleet import fleet
from tests.support.browser import chromium
from tests.support.cluster import Cluster
from tests.support.dashboard import link_for, start_dashboard, url_of
from tests.support.waiting import eventually

TRIALS = 7
TARGET_S = 1.0
AT_ONCE = 250
SERVICES = ("scheduler", "detector", "store", "topology")

STOPWATCH = """
window.shown = new Promise((resolve) => {
  setTimeout(() => resolve(Infinity), 60_000);
  const isShown = () => document.querySelector(SELECTOR) && !document.querySelector(".loading");
  new MutationObserver((_, observer) => {
    if (!isShown()) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
  }).observe(document, { childList: true, subtree: true });
});
"""


def make_busy(cluster: Cluster, nodes: int, tasks: int, jobs: int) -> dict[str, tuple[str, str]]:
    """Fill every node and queue more. Return each view's address and a selector that it draws."""
    client = cluster.client
    gang = client.submit(["sleep", "86400"], name="train", nodes=min(64, nodes), cpus=8)
    cluster.running_on(gang)
    for first in range(0, jobs, AT_ONCE):
        numbers = range(first, min(first + AT_ONCE, jobs))
        small = [{"command": ["true" if n % 10 else "false"], "name": f"ci-{n}"} for n in numbers]
        client.wait(client.submit_graph(small)[-1])
    array = client.submit(["sleep", "3600"], name="sweep", array=f"1-{tasks}", cpus=4, time="2h")
    eventually(lambda: client.status(array).tasks["running"] >= 2 * (nodes - 64), 600, 1)
    waiting = client.submit(["true"], name="wide", nodes=16, cpus=8)
    eventually(lambda: len(client.topology().hosts) == nodes, 600, 10)
    return {
        "Overview": ("overview", ".stacked"),
        "Topology": ("topology", ".heatmap"),
        "Topology, with a job lit": (f"topology?job={gang}", ".heatmap .outline"),
        "Jobs": ("jobs", "tbody"),
        "Jobs, searched": ("jobs?search=train", "tbody"),
        "The array": (f"jobs/{array}", ".timeline"),
        "Why a job waits": (f"jobs/{waiting}", ".cause"),
        "Nodes": ("nodes", "tbody"),
        "One node": ("nodes/n0000", ".load"),
    }


def log_in(browser: Browser, cluster: Cluster) -> dict:
    with browser.new_context() as context:
        (page := context.new_page()).goto(link_for(cluster))
        page.wait_for_selector(".me")
        return context.storage_state()


def first_view_s(browser: Browser, session: dict, url: str, selector: str) -> float:
    with browser.new_context(storage_state=session) as context:
        page = context.new_page()
        page.add_init_script(STOPWATCH.replace("SELECTOR", repr(selector)))
        time.sleep(1)  # A tab's process is started before anyone has typed an address.
        page.goto(url, wait_until="commit")
        return page.evaluate("window.shown") / 1000


def core_shares(processes: dict[str, psutil.Process], seconds: float = 20) -> str:
    for process in processes.values():
        process.cpu_percent()
    time.sleep(seconds)
    return ", ".join(f"{name} {process.cpu_percent():.0f}%" for name, process in processes.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=5_000)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--jobs", type=int, default=2_000, help="that have ended and are kept")
    parser.add_argument("--heartbeat", type=float, default=1, metavar="SECONDS")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(contextlib.closing(Cluster(folder)))
        beat_s = options.heartbeat
        # One process beats for all nodes, and shares its cores with the services and the browser.
        cluster.configure(heartbeat=f"{beat_s}s", failed_after="2m")
        cluster.start_control_plane(*SERVICES)
        start_dashboard(cluster)
        processes = {name: cluster[name].process for name in (*SERVICES, "dashboard")}
        processes["nats-server"] = cluster["bus"].process.children()[0]
        processes["fleet"] = stack.enter_context(fleet(cluster, options.nodes)).process
        views = make_busy(cluster, options.nodes, options.tasks, options.jobs)
        print(f"{options.nodes:,} nodes that beat every {beat_s:g} s, {options.tasks:,} tasks")
        print(f"Of a core, with nobody looking: {core_shares(processes)}")
        browser = stack.enter_context(chromium())
        session = log_in(browser, cluster)
        print(f"{'First view, in seconds':26} median  worst  (of {TRIALS}; target {TARGET_S:g})")
        for title, (place, selector) in views.items():
            url = f"{url_of(cluster)}#/{place}"
            times = [first_view_s(browser, session, url, selector) for _ in range(TRIALS)]
            print(f"{title:26} {statistics.median(times):6.2f} {max(times):6.2f}", flush=True)
        states = Counter(str(node.state) for node in cluster.client.nodes())
        print(f"The nodes at the end: {dict(states)}")


if __name__ == "__main__":
    main()
