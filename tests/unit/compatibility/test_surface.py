import copy
import json

import pytest

from scripts.reference import files
from tests.support.compatibility.breaks import breaks
from tests.support.compatibility.record import RELEASES
from tests.support.compatibility.surface import surface


@pytest.fixture(scope="module")
def present():
    return json.loads(json.dumps(surface()))


@pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda folder: folder.name)
def test_what_a_release_offered_is_still_offered(release, present):
    assert breaks(json.loads((release / "surface.json").read_text()), present) == []


def test_the_generated_docs_are_current():
    stale = [n for n, text in files.contents().items() if (files.DOCS / n).read_text() != text]

    assert stale == [], "run `make reference`"


def changed(surface, path, value):
    """With `value` at the path, or nothing there if it is None."""
    *way, last = path.split("/")
    holder = surface = copy.deepcopy(surface)
    for step in way:
        holder = holder[step]
    if value is None:
        del holder[last]
    else:
        holder[last] = value
    return surface


@pytest.mark.parametrize(
    ("path", "value", "complaint"),
    [
        ("takes/verb retry", None, "verb retry: it is gone"),
        ("$defs/Wait/properties/wait_s", None, "verb wait.wait_s: it is gone"),
        ("$defs/Wait/required", ["id", "wait_s"], "verb wait.wait_s: it is now required"),
        ("$defs/Wait/properties/wait_s/maximum", 20, "verb wait.wait_s: its maximum is tighter"),
        ("$defs/Wait/properties/wait_s/default", 5, "verb wait.wait_s: its default has changed"),
        ("$defs/Wait/properties/wait_s/type", "integer", "verb wait.wait_s: its type has changed"),
        ("$defs/Submitted/properties/id/type", "string", "verb submit.id: its type has changed"),
        ("$defs/Submitted/required", [], "verb submit.id: it is optional now"),
        ("$defs/LogChunk/properties/data", None, "verb logs.chunks[].data: it is gone"),
        ("$defs/NodeState/enum", ["asleep"], "verb drain.state: its choices have changed"),
        ("$defs/job/properties/cpus", None, "job file.jobs[].cpus: it is gone"),
        ("takes/volery logs/properties/-f", None, "volery logs.-f: it is gone"),
        (
            "takes/volery run/properties/--env/type",
            "value",
            "volery run.--env: its type has changed",
        ),
        ("takes/volery.Client.fetch/properties/to", None, "volery.Client.fetch.to: it is gone"),
        ("gives/volery.Topology/properties/hosts", None, "volery.Topology.hosts: it is gone"),
    ],
)
def test_an_incompatible_change_is_named(present, path, value, complaint):
    assert complaint in breaks(present, changed(present, path, value))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("takes/verb sing", {"type": "object"}),
        ("$defs/Wait/properties/quietly", {"type": "boolean"}),
        ("$defs/Wait/properties/wait_s/maximum", 60),
        ("$defs/Scale/required", ["id"]),
        ("$defs/Scale/properties/replicas/type", ["number", "string"]),
        ("$defs/Submitted/properties/at", {"type": "number"}),
        ("$defs/JobStatus/properties/exit_code", {"type": "integer"}),
    ],
)
def test_a_compatible_one_passes(present, path, value):
    assert breaks(present, changed(present, path, value)) == []
