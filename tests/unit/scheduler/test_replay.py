import gzip
import json

import pytest
from typer.testing import CliRunner

from volery import VoleryError
from volery_services.cli.jobs import trace
from volery_services.cli.main import app
from volery_services.scheduler import replay
from volery_services.scheduler.state.rules import Rules


def line(submitted, run, cpus, limit=-1, user=1):
    return f"1 {submitted} -1 {run} {cpus} -1 -1 -1 {limit} -1 1 {user} -1 -1 -1 -1 -1 -1"


SMALL = "\n".join(
    [
        "; MaxProcs: 4",
        line(0, 100, 3, limit=100),
        line(10, 500, 4, limit=50),
        line(20, 30, 1, limit=80),
        line(30, -1, 1),
        line(30, 5, 9),
    ]
)


def simulate(*arguments):
    result = CliRunner().invoke(app, ["simulate", *map(str, arguments)], catch_exceptions=False)
    return result.stdout, result.stderr


def test_policies_are_compared_on_a_trace_that_can_be_worked_by_hand(tmp_path):
    (path := tmp_path / "small.swf").write_text(SMALL)
    printed, said = simulate(path, "--policy", "fcfs,easy", "--json")
    fcfs, easy = json.loads(printed)

    assert (fcfs["jobs"], fcfs["max_wait_s"], easy["max_wait_s"]) == (3, 130, 90)
    assert easy["mean_wait_s"] == 30
    assert easy["mean_bounded_slowdown"] == pytest.approx((1 + 140 / 50 + 1) / 3)
    assert easy["utilisation"] == pytest.approx((300 + 200 + 30) / (4 * 150))
    assert "1 job(s) with no submit time" in said
    assert "1 job(s) that need more than 4 CPUs" in said
    assert json.loads(simulate(path, "--cpus", 20, "--json")[0])["max_wait_s"] == 0


def test_a_machine_runs_more_jobs_at_once_than_a_node_could():
    jobs = [replay.TraceJob(0, 10, 1, None, "1")] * 2500
    assert replay.figures(jobs, 2500, Rules()).max_wait_s == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.swf", ("\ufeff" + SMALL.replace("\n", " \r\n\r\n")).encode()),
        ("tabs.swf", SMALL.replace(" ", "\t").encode()),
        ("old.swf", f"; Gr\xfc\xdfe\n{SMALL} ; a remark".encode("latin-1")),
        ("unsorted.swf", "\n".join(reversed(SMALL.splitlines())).encode()),
        ("packed.SWF.GZ", gzip.compress(SMALL.encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, name, content):
    (tmp_path / "clean.swf").write_text(SMALL)
    (tmp_path / name).write_bytes(content)

    assert trace.read(tmp_path / name) == trace.read(tmp_path / "clean.swf")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.swf", b"; nothing\n", "has no job"),
        ("a.swf", SMALL[:-10].encode(), "line 6: expected 18 numbers"),
        ("a.swf", line("nan", 1, 1).encode(), "line 1: field 2 is 'nan', not a number"),
        ("a.swf", line("1e20", 1, 1).encode(), "line 1: field 2 is over"),
        ("a.swf", b"1 " * 100_000, "line 1: the limit is"),
        ("a.swf.gz", SMALL.encode(), "not a whole gzip file"),
        ("a.swf.gz", gzip.compress(SMALL.encode())[:-12], "not a whole gzip file"),
    ],
    ids=range(7),
)
def test_a_bad_trace_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(VoleryError, match=message):
        trace.read(tmp_path / name)
