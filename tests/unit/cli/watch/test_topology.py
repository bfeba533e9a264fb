"""`volery topology` on matrix files."""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.cluster import VOLERY
from volery import VoleryError
from volery_services.cli.watch.topology import app

MATRIX = """\
host,a1,a2,b1,b2,far
a1,0,0.05,10,10.5,unreachable
a2,0.05,0,11,10,80
b1,10,11,0,0.04,80
b2,10.5,10,0.04,0,
far,unreachable,80,80,,0
"""

Run = Callable[..., str]


@pytest.fixture
def matrix(tmp_path: Path) -> Path:
    (path := tmp_path / "matrix.csv").write_text(MATRIX)
    return path


@pytest.fixture
def run(matrix: Path) -> Run:
    def run(*arguments: str) -> str:
        flags = ["--matrix", str(matrix), "--unit", "ms"]
        return CliRunner().invoke(app, [*arguments, *flags], catch_exceptions=False).stdout

    return run


def test_show_draws_the_clusters_as_a_tree(run: Run) -> None:
    assert run("show").splitlines() == [
        "5 hosts, 80 ms between groups (max 80 ms), 1 pair unreachable, 1 pair unknown",
        "├─ 4 hosts, 10.2 ms between groups (max 11 ms)",
        "│  ├─ c1  2 hosts, 50 us inside (max 50 us): a1, a2",
        "│  └─ c2  2 hosts, 40 us inside (max 40 us): b1, b2",
        "└─ c3  1 host: far",
        "",
        "Pairs: 8 measured, 1 unreachable, 1 unknown",
        "Unreachable: a1 / far",
    ]


def test_the_queries_print_json(run: Run) -> None:
    def ask(*arguments: str):
        return json.loads(run(*arguments, "--json"))

    assert ask("distance", "a1", "b2").items() >= {("rtt_us", 10500), ("source", "measured")}
    assert ask("distance", "far")["a1"].items() >= {("rtt_us", None), ("source", "unreachable")}
    assert ask("clusters") == [["a1", "a2"], ["b1", "b2"], ["far"]]
    assert ask("clusters", "1", "--linkage", "min") == [["a1", "a2", "b1", "b2"], ["far"]]
    assert ask("closest", "2", "--within", "40us")["hosts"] == ["b1", "b2"]
    assert ask("show")["clusters"]["c2"] == ["b1", "b2"]


def test_the_queries_print_text(run: Run) -> None:
    assert run("distance", "a1", "a2") == "50 us, measured\n"
    assert run("distance", "b2").splitlines()[1::3] == ["b1    40 us, measured", "far   unknown"]
    assert run("clusters", "3") == "a1 a2\nb1 b2\nfar\n"
    assert run("closest", "4") == "a1 a2 b1 b2\ndiameter 11 ms\n"
    assert run("export") == MATRIX


def test_a_host_name_cannot_steer_the_terminal(matrix: Path, run: Run) -> None:
    matrix.write_text(MATRIX.replace("far", "[red]\x1b[2J"))

    for command in ["show"], ["clusters"], ["distance", "a1"], ["closest", "4"]:
        assert "\x1b" not in run(*command)
    assert "[red]\\x1b[2J" in run("show")


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["closest", "2", "--within", "5"], 2, b"--within: expected a duration with its unit"),
        (["closest", "3", "--within", "5us"], 1, b"are 10 us apart, over the 5 us asked for"),
        (["distance", "a1", "a9"], 1, b"no host, node or address 'a9'"),
        (["clusters", "--unit", "s"], 2, b"line 3: value 5, '80', is over a minute in s"),
    ],
)
@pytest.mark.slow
def test_a_refusal_is_one_line(matrix: Path, arguments: list[str], code: int, cause: bytes) -> None:
    command = [*VOLERY, "topology", *arguments, "--matrix", matrix]
    refused = subprocess.run(command, capture_output=True)

    assert (refused.returncode, refused.stdout) == (code, b"")
    assert len(refused.stderr.splitlines()) == 1
    assert cause in refused.stderr


def test_a_bad_flag_is_named(run: Run) -> None:
    with pytest.raises(VoleryError, match="--within: expected a duration with its unit"):
        run("closest", "2", "--within", "5")
