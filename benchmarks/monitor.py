"""What watching costs, in CPU time: on the scheduler's hot path, and at 5,000 nodes.

python -m benchmarks.monitor [NODES]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import httpx
import psutil

from benchmarks.fleet import fleet
from tests.monitoring.kit import samples
from tests.support.bench import Bench
from tests.support.cluster import Cluster
from tests.support.dashboard import start_dashboard, url_of
from tests.support.waiting import eventually
from volery_services.scheduler.census import CensusTaker

TASKS = 1_000_000
JOBS = 100_000
TASKS_TIMED = 4_000
WATCH_S = 40
MIB = 1 << 20


class Core(Bench):
    def flush(self) -> None:
        """Without the standby, and the record of what was sent."""
        while self.scheduler.flush().has_more:
            pass


class NoAccounts:
    def _ignore(self, *_: object) -> None:
        pass

    on_placed = on_rank_ended = on_task_ended = _ignore


def task_us(core: Core, tasks: range) -> float:
    """From placing a task of an array to its end, with each report in a batch of its own."""
    began_at = time.process_time()
    for task in tasks:
        core.scheduler.advance(core.now + task / 1000)
        core.tell(1, task)
        core.end(1, task)
    return (time.process_time() - began_at) / len(tasks) * 1e6


def hot_path() -> None:
    """The two take short turns, so that both meet the same noise."""
    bare, hooked = Core("a", "b", cpus=4), Core("a", "b", cpus=4)
    for core in (bare, hooked):
        core.submit(array=f"0-{TASKS - 1}")
    bare.state.head.accounts, bare.state.jobs[1].effort = NoAccounts(), None
    CensusTaker(hooked.scheduler)
    turns = (range(first, first + 10) for first in range(0, TASKS_TIMED, 10))
    pairs = [(task_us(bare, tasks), task_us(hooked, tasks)) for tasks in turns]
    base = median(without for without, _ in pairs)
    added = median(both - without for without, both in pairs)
    print(f"a task in the core: {base:.0f} us, and {added:.0f} us more for all the hooks")


def census(nodes: int) -> None:
    core = Core(*(f"n{number}" for number in range(nodes)), cpus=2)
    array = core.submit(array=f"0-{TASKS - 1}")
    for number in range(JOBS):
        core.submit(cpus=1 + (number % 100 == 0) * 64)
    taker, turns = CensusTaker(core.scheduler), []

    def timed() -> bool:
        began_at = time.process_time()
        is_whole = taker.take().census is not None
        turns.append((time.process_time() - began_at) * 1000)
        return is_whole

    eventually(timed, every_s=0)
    print(f"a new leader's census: {sum(turns):.0f} ms, in turns of at most {max(turns):.0f} ms")
    timed()
    print(f"a census after no change: {turns[-1]:.2f} ms")
    for task in range(1000):
        core.end(array, task)
    timed()
    print(f"a census after 1,000 tasks have ended: {turns[-1]:.1f} ms")


def share_of_a_core(process: psutil.Process) -> Callable[[], str]:
    process.cpu_percent()
    return lambda: f"{process.cpu_percent():.1f}% of a core"


def live(nodes: int) -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.configure(heartbeat=5, failed_after=60)  # One process plays all the nodes.
        cluster.start_control_plane("scheduler", "detector", "store", "topology")
        start_dashboard(cluster)
        with fleet(cluster, nodes, cpus=2), httpx.Client(trust_env=False) as http:

            def scrape() -> httpx.Response:
                return http.get(f"{url_of(cluster)}metrics")

            cluster.client.submit(["sleep", "3600"], array=f"1-{TASKS}")
            eventually(lambda: samples(scrape().text).get("tasks{running}") == 2 * nodes, 600, 1)
            eventually(lambda: samples(scrape().text).get("probed_pairs{working}"), 600, 1)
            dashboard, scrapes = cluster["dashboard"].process, []
            used = share_of_a_core(dashboard)
            for _ in range(WATCH_S // 5):
                time.sleep(5)
                scrapes.append(scrape())
            print(f"the dashboard: {used()}, {dashboard.memory_info().rss / MIB:.0f} MiB")
            took_ms = median(each.elapsed.total_seconds() * 1000 for each in scrapes)
            series = len(samples(scrapes[-1].text))
            print(f"a scrape: {series} series, in a median of {took_ms:.1f} ms")
        cluster.services.clear()  # Their logs are of no interest here.


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 5_000
    hot_path()
    census(count)
    live(count)
