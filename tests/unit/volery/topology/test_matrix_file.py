import io
import math
from pathlib import Path

import pytest

from tests.support.networks import outside_data
from volery.errors import VoleryError
from volery.topology import matrix_file
from volery.topology.snapshot import Topology

CLEAN = [[0, 1.5, 1200], [1.5, 0, 30], [1200, 30, 0]]

NAMELESS = {
    "commas": "0,1.5,1200\n1.5,0,30\n1200,30,0\n",
    "tabs, CRLF and a BOM": "\ufeff0\t1.5\t1200\r\n1.5\t0\t30\r\n1200\t30\t0\r\n",
    "aligned with spaces": "   0  1.5  1200\n 1.5    0    30\n1200   30     0",
    "decimal commas": "0;1,5;1.200\n1,5;0;30\n1.200;30;0\n",
    "thousands": '0,1.5,"1,200"\n1.5,0,30\n"1,200",30,0\n',
    "units and exponents": "0, 1.5 us, 1.2ms\n15e-1, 0, 30\n1 200, 3E1, 0\n",
    "asymmetric": "0,1,1200\n1.5,0,30\n900,30,0\n",
    "gaps": ",1.5,\nNA,,30\n1200,-,\n",
    "an empty diagonal": ",1.5,1200\n1.5,,30\n1200,30,\n",
    "zeros for gaps, and a diagonal": "7,0,1200\n1.5,7,30\n0,30,7\n",
    "lower triangle": "0\n1.5,0\n1200,30,0\n",
    "upper triangle": "0,1.5,1200\n,0,30\n,,0\n",
    "margins": "# ping\nRound trips,,,,\n,,,,\n,0,1.5,1200,\n\n,1.5,0,30,\n,1200,30,0,\n\n",
    "as pandas numbers it": ",0,1,2\n0,0,1.5,1200\n1,1.5,0,30\n2,1200,30,0\n",
}
NAMED = {
    "both sides": "host,a,b,c\na,0,1.5,1200\nb,1.5,0,30\nc,1200,30,0\n",
    "an empty corner": '"";"a";"b";"c"\n"a";0;1.5;1200\n"b";1.5;0;30\n"c";1200;30;0\n',
    "no corner": "a b c\na 0 1.5 1200\nb 1.5 0 30\nc 1200 30 0\n",
    "above only": "a,b,c\n0,1.5,1200\n1.5,0,30\n1200,30,0\n",
    "beside only": "a,0,1.5,1200\nb,1.5,0,30\nc,1200,30,0\n",
    "rows in another order": ",a,b,c\nc,1200,30,0\na,0,1.5,1200\nb,1.5,0,30\n",
    "a bare triangle": "a\nb,1.5\nc,1200,30\n",
    "a title": "sep=;\nLab, in us\n;a;b;c\na;0;1,5;1200\nb;1,5;0;30\nc;1200;30;0\n",
}
REFUSED = {
    "": "line 1: the file holds no matrix",
    "a,b\n": "line 1: there are names, but no rows",
    "0,1,2\n1,0\n2,3,0\n": "line 2: expected 3 values, found 2",
    "0,1,2\n1,0,3,4\n2,3,0\n": "line 2: expected 3 values, found 4",
    "0,1,2\n1,0,3\n": "line 2: 3 columns of values need 3 rows, not 2",
    "0,1,2\n\n1,0,fast\n2,3,0\n": "line 3: value 3, 'fast', is not a number",
    "0,x\n1,0\n": "line 1: value 2, 'x', is not a number",
    "0,-1\n1,0\n": "line 1: value 2, '-1', is negative",
    "0,1e99\n1,0\n": "line 1: value 2, '1e99', is over a minute",
    "0;1,200\n1,200;0\n": "line 1: value 2, '1,200', could be a fraction or 1200",
    "0;1.200\n950;0\n": "line 1: value 2, '1.200', could be a fraction or 1200",
    "0;1.5\n2,5;0\n": "line 2: value 1, '2,5', does not use '.'",
    ",a,a\na,0,1\nb,1,0\n": "line 1: the host 'a' is named twice",
    ",a,b\na,0,1\nc,1,0\n": "line 3: no column is named 'c'",
    ",a,b\na,0,1\n": "line 1: no row is named 'b'",
    ",5,7\n5,0,3\n7,3,0\n": "line 1: these could be hosts or distances",
    "#DIV/0!,5\n5,0\n": "line 1: value 1, '#DIV/0!', is not a number",
    "1\n2,3\n": "line 1: a triangle needs its diagonal",
}


def read(tmp_path: Path, text: str, unit: str = "us") -> Topology:
    (path := tmp_path / "matrix.csv").write_bytes(text.encode())
    return matrix_file.read(path, unit)


def rtts(topology: Topology) -> list[list[float | None]]:
    return [[topology.distance(a, b).rtt_us for b in topology.hosts] for a in topology.hosts]


@pytest.mark.parametrize("form", NAMELESS | NAMED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path: Path, form: str) -> None:
    topology = read(tmp_path, (NAMELESS | NAMED)[form])

    assert topology.hosts == tuple("abc" if form in NAMED else "012")
    assert rtts(topology) == CLEAN


@pytest.mark.parametrize("text", REFUSED)
def test_a_refusal_names_the_line_and_the_cause(tmp_path: Path, text: str) -> None:
    with pytest.raises(VoleryError) as refusal:
        read(tmp_path, text)

    assert refusal.value.code == "invalid"
    assert f"matrix.csv, {REFUSED[text]}" in refusal.value.message


def test_a_file_that_is_missing_or_not_text_is_refused(tmp_path: Path) -> None:
    with pytest.raises(VoleryError, match="No such file"):
        matrix_file.read(path := tmp_path / "matrix.csv")
    path.write_text("0,1\n1,0\n", encoding="utf-16")
    with pytest.raises(VoleryError, match="not UTF-8"):
        matrix_file.read(path)


@pytest.mark.parametrize("unit", ["us", "ms", "s"])
@pytest.mark.parametrize(
    "hosts", [["0", "1", "2"], ["10.0.0.1", "192.168.100.200", "::1"], ["a,b", "é; x", "host"]]
)
def test_an_export_reads_back_the_same(tmp_path: Path, hosts: list[str], unit: str) -> None:
    original = Topology.from_matrix([[0, 139.1, None], [1, 0, math.nan], [1, math.nan, 0]], hosts)
    matrix_file.write(original, exported := io.StringIO(), unit)

    copy = read(tmp_path, exported.getvalue(), unit)

    assert [copy.distances(host) for host in hosts] == [original.distances(host) for host in hosts]
    assert copy.distance(*hosts[1:]).source == "unknown"
    assert copy.distance(*hosts[::2]).source == "unreachable"


def test_the_zeros_of_the_seattle_matrix_are_not_the_closest_pairs() -> None:
    topology = matrix_file.read(outside_data("rtt/seattle_99_t1.tsv"), "s")

    assert len(topology.hosts) == 99
    assert topology.closest(2).diameter_us >= 10_000
