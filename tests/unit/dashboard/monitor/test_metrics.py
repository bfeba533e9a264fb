"""The scrape, as Prometheus's parser reads it, and the history behind the page's charts."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.monitor import LEADERS, Counting, samples
from tests.support.paths import ROOT
from volery import limits
from volery.messages.overview import DAY_S, Alerts, Use
from volery.messages.topology import Host
from volery.topology.measurements import UNREACHABLE, Links, Measurements
from volery.wire import encode
from volery_services.dashboard.monitor.history import POINTS, HistoryRecorder
from volery_services.dashboard.monitor.metrics import render
from volery_services.dashboard.monitor.observation import Network, Observation

NO_ALERTS = Alerts(active=[], cleared=[])
RACKS = Measurements(
    tuple(Host(name=name, cluster=name[0]) for name in ("a1", "a2", "b1", "b2")),
    Links.of([0, 0, 1, 2], [1, 2, 3, 3], [100, 9_000, UNREACHABLE, 300], [0] * 4, [0] * 4),
)


def scrape(bench, **known):
    return render(bench.observation(network=Network.of(RACKS), **known), NO_ALERTS).decode()


def test_a_scrape_has_the_current_figures():
    bench = Counting("a", "b", "c", cpus=2)
    bench.fail("c")
    job = bench.submit(array="1-1000000")
    bench.submit(gpus=1)
    bench.wait(30)
    bench.finish(job, task=1)

    found = samples(scrape(bench, leaders=LEADERS | {"store": None}))
    expected = {
        "nodes{busy}": 2,
        "nodes{failed}": 1,
        "jobs{running}": 1,
        "tasks{queued}": 999_996,
        "tasks{running}": 4,
        "misfit_jobs": 1,
        "resource_offered{cpus}": 4,
        "resource_used{cpus}": 4,
        "longest_wait_seconds": 30,
        "attempts_total{completed}": 1,
        "start_delay_seconds_bucket{10.0}": 0,
        "start_delay_seconds_bucket{60.0}": 1,
        "start_delay_seconds_bucket{+Inf}": 1,
        "start_delay_seconds_sum": 30,
        "queue_wait_seconds_count": 1,
        "rtt_seconds{within,median}": 0.0002,
        "rtt_seconds{between,max}": 0.009,
        "probed_pairs{unreachable}": 1,
        "host_clusters": 2,
        "leader{scheduler}": 1,
        "leader{store}": 0,
        "alerts{partition}": 0,
    }
    assert {name: found[name] for name in expected} == expected


def test_more_nodes_users_and_jobs_add_no_series():
    small, large = Counting("a"), Counting(*(f"node{number}" for number in range(50)))
    for number in range(100):
        large.submit(f"user{number}", name=f"job{number}")

    assert samples(scrape(small)).keys() == samples(scrape(large)).keys()


def test_the_name_of_a_resource_stays_a_label():
    name = 'x"} 1 \\'
    assert samples(scrape(Counting("a", resources={name: 7})))[
        f"resource_offered{{resource:{name}}}"
    ] == pytest.approx(7)


def test_what_is_not_known_is_left_out_and_not_given_as_zero():
    assert samples(render(Observation(), None).decode()) == {
        "source_up{scheduler}": 0,
        "source_up{topology}": 0,
    }


def test_a_cluster_with_no_hosts_has_no_round_trips():
    assert Network.of(Measurements()) == Network()


def test_the_manual_lists_exactly_the_metrics_that_are_served():
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    rows = re.findall(r"^\| (`volery_.*?) \|", manual, re.MULTILINE)
    listed = {name.removesuffix("_total") for row in rows for name in re.findall(r"`(\w+)`", row)}

    assert listed == {each.name for each in text_string_to_metric_families(scrape(Counting("a")))}


def figures(used, name="cpus"):
    plain = Counting().statistics().figures
    resources = {name: Use(used=used, total=100)}
    return plain.model_copy(update={"tasks_queued": 2 * used, "resources": resources})


def test_a_point_is_the_mean_of_its_step_and_a_gap_is_null():
    recorder = HistoryRecorder()
    for at, known in ((0, figures(10)), (1, figures(20)), (2, None), (6, figures(40))):
        recorder.add(known, at)

    history = recorder.over(600)
    assert (history.step_s, history.at) == (2, [0, 2, 4, 6])
    assert history.used == {"cpus": [15, None, None, 40]}
    assert history.tasks_queued == [30, None, None, 80]
    assert recorder.over(3600).used == {"cpus": [23.33]}
    assert recorder.over(0).at == []


def test_a_resource_keeps_its_past_until_that_has_scrolled_out():
    recorder = HistoryRecorder()
    recorder.add(figures(1, "gpus"), 0)
    recorder.add(figures(1), 2)
    assert recorder.over(900).total == {"cpus": [0, 100], "gpus": [100, 0]}

    recorder.add(figures(1), 902)
    assert list(recorder.over(900).total) == ["cpus"]


def test_history_is_bounded_however_the_clock_and_the_resources_change():
    recorder, plain = HistoryRecorder(), figures(1)
    for step in [*range(500, 1000), 10**7, 5]:
        resources = {f"resource:{step % 100}": Use(used=10**15 / 3, total=10**15)}
        recorder.add(plain.model_copy(update={"resources": resources}), step * DAY_S / POINTS)
        if step in (999, 10**7, 5):
            assert len(recorder.over(DAY_S).at) == (POINTS if step == 999 else 1)
            assert len(encode(recorder.over(DAY_S))) < limits.MESSAGE_BYTES / 2
