"""`volery topology`, which queries the distances in the live network or in a matrix file."""

import enum
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import volery
from volery.errors import VoleryError
from volery.text import plural, printable, short_list
from volery.units import format_seconds, parse_duration
from volery_services.cli.flags import option
from volery_services.cli.terminal import JsonFlag, print_json, print_table, say

if TYPE_CHECKING:
    from volery.messages.topology import Distance
    from volery.topology.outline import Branch, Outline
    from volery.topology.snapshot import Topology

app = typer.Typer(help="Show the distances between hosts.", no_args_is_help=True)

_BASES = {"detour": "from paths through a third host", "bus": "from the bus and labels"}
Unit = enum.StrEnum("Unit", "us ms s")


class Linkage(enum.StrEnum):
    min = "min"
    max = "max"
    avg = "avg"


MatrixOption = Annotated[
    Path | None, option("Use this matrix of round trips, not the live cluster.", "FILE")
]
UnitOption = Annotated[Unit, option("The unit of the matrix's numbers.")]


@app.command()
def show(matrix: MatrixOption = None, unit: UnitOption = Unit.us, json: JsonFlag = False) -> None:
    """Draw the clusters as a tree, with their round trips."""
    from volery.topology.outline import outline

    found = outline(_load(matrix, unit))
    if json:
        print_json(found)
    elif found.hosts:
        print("\n".join(map(printable, [*_draw(found.tree), "", *_notes(found)])))
    else:
        say("no agent has reported yet")


@app.command()
def distance(
    a: Annotated[str, typer.Argument(help="A host, a node or an address.")],
    b: Annotated[str | None, typer.Argument(help="Another one. Default: all others.")] = None,
    matrix: MatrixOption = None,
    unit: UnitOption = Unit.us,
    json: JsonFlag = False,
) -> None:
    """Print the round trip between two hosts, and how it is known."""
    topology = _load(matrix, unit)
    if json:
        print_json(topology.distances(a) if b is None else topology.distance(a, b))
    elif b is not None:
        print(_describe(topology.distance(a, b)))
    else:
        nearest_first = sorted(
            topology.distances(a).items(), key=lambda item: item[1].rtt_us or float("inf")
        )
        print_table(["HOST", "DISTANCE"], [(host, _describe(d)) for host, d in nearest_first])


@app.command()
def clusters(
    k: Annotated[
        int | None, typer.Argument(min=1, help="How many. Default: the natural clusters.")
    ] = None,
    linkage: Annotated[
        Linkage, option("With K: which distance between two groups counts.")
    ] = Linkage.avg,
    matrix: MatrixOption = None,
    unit: UnitOption = Unit.us,
    json: JsonFlag = False,
) -> None:
    """Group the hosts, and print one group on each line."""
    groups = _load(matrix, unit).clusterize(k, linkage.value)
    if k and len(groups) > k:
        say(f"{len(groups)} groups are left: unreachable pairs keep them apart")
    if json:
        print_json(groups)
    else:
        for group in groups:
            print(printable(" ".join(group)))


@app.command()
def closest(
    k: Annotated[int, typer.Argument(min=1, help="How many hosts.")],
    within: Annotated[str | None, option("Fail unless all are this close, as in 5ms.", "T")] = None,
    matrix: MatrixOption = None,
    unit: UnitOption = Unit.us,
    json: JsonFlag = False,
) -> None:
    """Find the K hosts, busy or not, whose longest round trip to each other is shortest."""
    try:
        bound = None if within is None else parse_duration(within, None) / timedelta(microseconds=1)
    except ValueError as error:
        raise VoleryError("invalid", f"--within: {error}") from None
    found = _load(matrix, unit).closest(k, bound)
    if json:
        print_json(found)
    else:
        print(printable(" ".join(found.hosts)))
        print(f"diameter {_rtt(found.diameter_us)}{', estimated' if found.estimated else ''}")


@app.command()
def export(matrix: MatrixOption = None, unit: UnitOption = Unit.us) -> None:
    """Print every distance as CSV, which --matrix reads back."""
    from volery.topology import matrix_file

    matrix_file.write(_load(matrix, unit), sys.stdout, unit)


def _load(matrix: Path | None, unit: Unit) -> "Topology":
    if matrix is None:
        with volery.Client() as client:
            return client.topology()
    from volery.topology import matrix_file

    return matrix_file.read(matrix, unit)


def _draw(branch: "Branch", lead: str = "", indent: str = "") -> Iterator[str]:
    yield lead + _label(branch)
    for part in branch.parts:
        fork, stem = ("└─ ", "   ") if part is branch.parts[-1] else ("├─ ", "│  ")
        yield from _draw(part, indent + fork, indent + stem)


def _label(branch: "Branch") -> str:
    facts = []
    if branch.median_us is not None:
        where = "between groups" if branch.parts else "inside"
        facts.append(f"{_rtt(branch.median_us)} {where} (max {_rtt(branch.max_us)})")
    if branch.unreachable_pairs:
        facts.append(f"{plural(branch.unreachable_pairs, 'pair')} unreachable")
    if branch.unknown_pairs:
        facts.append(f"{plural(branch.unknown_pairs, 'pair')} unknown")
    summary = ", ".join([plural(len(branch.hosts), "host"), *facts])
    if branch.parts:
        return summary
    return f"{branch.name or 'not measured'}  {summary}: {short_list(branch.hosts)}"


def _notes(found: "Outline") -> Iterator[str]:
    yield "Pairs: " + (", ".join(f"{n} {source}" for source, n in found.pairs.items() if n) or "0")
    if found.unreachable:
        pairs = [f"{a} / {b}" for a, b in found.unreachable]
        yield f"Unreachable: {short_list(pairs, found.pairs['unreachable'])}"
    if blocked := [host.name for host in found.hosts if host.udp_blocked]:
        yield f"UDP is blocked, so these are estimated {_BASES['bus']}: {short_list(blocked)}"


def _describe(found: "Distance") -> str:
    facts = [] if found.rtt_us is None else [_rtt(found.rtt_us)]
    if found.basis:
        facts.append(f"estimated {_BASES[found.basis]}")
    elif found.age_s is not None and found.rtt_us is not None:
        facts.append(f"measured {format_seconds(max(found.age_s, 0.1))} ago")
    else:
        facts.append(found.source)
    if found.loss:
        facts.append(f"{found.loss:.0%} loss")
    return ", ".join(facts)


def _rtt(microseconds: float | None) -> str:
    return "unknown" if microseconds is None else format_seconds(microseconds / 1e6)
