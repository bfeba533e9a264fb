"""Tests job files as people write them, and their published schema."""

import json
import time
from datetime import timedelta
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support.paths import ROOT
from volery import VoleryError, limits
from volery.draft import Draft, Packer
from volery.jobfile.graphs import GraphDraft
from volery.jobfile.syntax import from_json, from_yaml
from volery.messages.graph import Graph
from volery.wire import decode

SCHEMA = ROOT / "docs/job-file.schema.json"

AS_TYPED = """\
version: 1
defaults:
  time: 1:00:00
  env: {COUNTRY: no, PYTHON: 3.10}
  cpus: 0.5
jobs:
  - &first
    name: first
    command: [chmod, 0644, ~, null, "{}"]
    array: 0-15%4
    memory: 16gb
    exclusive: yes
  - <<: *first
    name: 2
    time: null
    env: {COUNTRY: se}
    after_each: first
    resource: {licence: 2}
  - script: |
      echo é
    cwd: out
    after: [2, 7]
"""


@pytest.fixture
def read(tmp_path):
    """Return a function that saves a job file, and gives the graph that would be submitted."""

    async def read(text, name="jobs.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return decode(Graph, await GraphDraft.of(tmp_path / name, "k").pack(Packer(None, None)))

    return read


async def test_values_mean_what_people_typed(read, tmp_path):
    graph = await read(AS_TYPED)
    first, second, third = graph.jobs

    assert first.command == ("chmod", "0644", "~", "null", "{}")
    assert (first.time, first.cpus, first.memory) == (timedelta(hours=1), 0.5, 16 << 30)
    assert (first.array, first.max_running, first.exclusive) == ("0-15", 4, True)
    assert first.env == {"COUNTRY": "no", "PYTHON": "3.10"}
    assert second.env == {"COUNTRY": "se", "PYTHON": "3.10"}
    assert (second.time, second.array, second.resource) == (None, "0-15", {"licence": 2})
    assert (second.after_each, third.after) == (("first",), ("2", 7))
    assert (third.script, third.cwd) == ("echo é\n", str(tmp_path / "out"))
    assert graph.submit_dir == str(tmp_path)


@pytest.mark.parametrize("name", ["jobs.yaml", "jobs.json"])
async def test_a_byte_order_mark_and_crlf_change_nothing(read, name):
    text = AS_TYPED if name == "jobs.yaml" else json.dumps(from_yaml(AS_TYPED), indent="\t")

    assert await read("\ufeff" + text.replace("\n", "\r\n"), name) == await read(AS_TYPED)


async def test_json_may_give_numbers_and_truth_values_for_text(read):
    job = '{"command": ["sleep", 1.50], "env": {"A": true}, "preemptible": true, "after": 3}'
    (found,) = (await read(f'{{"jobs": [{job}]}}', "jobs.json")).jobs

    assert (found.command, found.env) == (("sleep", "1.50"), {"A": "true"})
    assert (found.preemptible, found.after) == (True, (3,))


async def test_a_job_can_undo_any_of_the_defaults(read):
    defaults = "defaults: {command: [x], env: {A: 1, B: 2}, name: 7, output: ~/o}"
    text = f"{defaults}\njobs: [{{}}, {{name: b, script: y, env: {{A: null}}, after: 7}}]"
    _, job = (await read(text)).jobs

    assert (job.script, job.command, job.env, job.after) == ("y", (), {"B": "2"}, ("7",))
    assert job.output == str(Path.home() / "o")


def test_python_may_give_ranges_relative_folders_and_numpys_numbers():
    fields = {"command": ["x"], "array": range(2, 9, 3), "gpus": np.int64(1), "cwd": "here"}
    spec = Draft.of(fields).spec
    lines = Draft.of({"command": ["x"], "each_line": np.arange(2)}).inputs["each_line"]

    assert (spec.array, spec.gpus, spec.cwd) == ("2-8:3", 1, str(Path.cwd() / "here"))
    assert list(lines) == ["0", "1"]


@pytest.mark.parametrize("jobs", [[["echo"]], {"jobs": []}])
def test_a_graph_from_python_must_be_a_list_of_dicts(jobs):
    with pytest.raises(VoleryError, match="job number 1: expected a dict"):
        GraphDraft.of(jobs, None)


async def test_paths_are_relative_to_the_file(read, tmp_path):
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbfa b\r\n\r\nc\r\n")
    (tmp_path / "needs.txt").write_text("six\n")
    text = "jobs: [{command: [x], each_line: list.txt, requirements: needs.txt, send: list.txt}]"
    (job,) = (await read(text)).jobs

    assert (job.each_line, job.packages) == (("a b", "c"), "six\n")
    assert job.files


BILLION_LAUGHS = "a0: &a0 [ha]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)
)
ALIAS_CHAIN = "&a0 [x]" + "".join(f", &a{n + 1} [*a{n}]" for n in range(1000))
CYCLE = """jobs:
  - {name: a, command: [x], after: c}
  - {name: b, command: [x], after_any: a}
  - {name: c, command: [x], after: [b]}"""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CYCLE, "wait for each other: a -> c -> b -> a"),
        ("jobs: [{name: a, command: [x], after: b}]", "job a: its parent 'b' is no job's name"),
        ("jobs: [{name: a, command: [x], memory: lots}]", "job a: memory: expected a size"),
        ("jobs: [{command: [x], cpus: [1]}]", "job number 1: cpus: "),
        ("jobs: [{name: a, after-any: b}]", "after-any: unknown field; did you mean after_any?"),
        ("jobs: [{name: a, command: echo hi}]", "job a: command: expected a list"),
        ("jobs: [{name: a, command: [x], send: nowhere}]", "job a: there is no file or folder"),
        ("jobs: [{name: a, command: [x], send: [[b]]}]", "job a: send.0: "),
        ("jobs: [{name: a, command: [x], each_line: []}]", "job a: each_line: there are no lines"),
        ("jobs: [{command: [x], each_line: [b], array: 1}]", "cannot be combined with array"),
        ("jobs: [{name: a, command: [echo, {}]}]", 'job a: command: write {} in quotes, as "{}"'),
        ("jobs: [{command: [echo, --x={}]}]", "in [ ], put quotes around text that has {}"),
        ("jobs: [{command: [x], array: [1, 2]}]", "array: expected a range, such as 0-15 or 1,2"),
        ("jobs: [{command: [x], after: 'a, b'}]", "after: write several parents as a list"),
        ("jobs: [{name: a}]", "job a: command: a job needs a program"),
        ("jobs: [x]", "job number 1: expected a mapping"),
        ("jobs:\n  - name: a\n    name: b", "line 3, column 5: 'name' is given twice"),
        ("defaults: {cpu: 1}\njobs: [{command: [x]}]", "defaults: cpu: unknown field"),
        ("version: 2\njobs: [{command: [x]}]", "reads only version 1"),
        ("jobs: [{command: [x]}]\n---\njobs: [{command: [y]}]", "several YAML documents"),
        ("jobs: [{command: [ls, *csv]}]", "*csv names no anchor"),
        ("jobs: &a [*a]", "*a names no anchor"),
        ("jobs: !!python/object/apply:os.getcwd []", "no tags"),
        ("jobs:\n\t- command: [x]", "line 2, column 1: YAML is indented with spaces"),
        ("jobs:\n  - name: \0", "line 2: control characters"),
        (b"jobs: [{name: caf\xe9}]", "not UTF-8"),
        ("jobs: []".encode("utf-16-le"), "the file must be UTF-8 text"),
        ("", "expected a mapping"),
        ("jobs: []", "jobs: expected a list"),
        (BILLION_LAUGHS, "with its aliases spelled out, it is too large"),
        ("[" * 50 + "]" * 50, "nested too deeply"),
        ("- " * 100_000, "nested too deeply"),
        ("jobs: {[a]: b}", "line 1, column 8: a key must be text"),
        ("jobs: [{<<: [a]}]", "line 1, column 9: << takes mappings"),
        (f"jobs: [{{command: [x], send: [{ALIAS_CHAIN}]}}]", "job number 1: send.0: "),
        ("#" * 5_000_000, "over the limit of 4 MiB"),
        (f"jobs: [{'{command: [x]},' * 5_001}]", "5,001 jobs are over the limit"),
        (f"defaults: {{script: {'x' * 200_000}}}\njobs: [{'{},' * 5_000}]", "over the limit"),
    ],
    ids=lambda value: ascii(value)[:40],
)
async def test_a_mistake_is_named(read, text, cause):
    with pytest.raises(VoleryError) as refusal:
        await read(text)

    assert refusal.value.code in ("invalid", "too_large")
    assert "jobs.yaml: " in refusal.value.message
    assert cause in refusal.value.message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"jobs": [],\n "jobs": []}', "'jobs' is given twice"),
        ('{"jobs": [\n{"command": ["x"],}]}', "line 2, column"),
        ('{"jobs": [{"command": ["x"], "cpus": NaN}]}', "cpus: "),
        ('{"jobs": [{"command": ["\\ud800"]}]}', "command.0: "),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:40],
)
async def test_a_mistake_in_json_is_named(read, text, cause):
    with pytest.raises(VoleryError, match=cause):
        await read(text, "jobs.json")


@pytest.mark.slow
async def test_a_graph_may_be_a_chain_of_the_most_jobs(read):
    most = limits.JOBS_PER_GRAPH
    chain = [{"name": f"j{n}", "command": ["x"], "after": f"j{n + 1}"} for n in range(most)]
    del chain[-1]["after"]

    assert (await read(json.dumps({"jobs": chain}), "j.json")).order() == list(range(most))[::-1]


def test_nesting_is_allowed_up_to_the_limit():
    deepest = "[" * limits.JOB_FILE_DEPTH + '"a"' + "]" * limits.JOB_FILE_DEPTH

    for parse in (from_yaml, from_json):
        assert parse(deepest) == json.loads(deepest)
        with pytest.raises(ValueError, match="nested too deeply"):
            parse(f"[{deepest}]")


def test_an_alias_means_the_latest_anchor_of_its_name():
    assert from_yaml("[&a x, *a, &a y, *a]") == ["x", "x", "y", "y"]


def test_own_keys_override_merged_ones_and_the_first_merged_mapping_wins():
    assert from_yaml("{a: 1, <<: [{a: 2, b: 2}, {b: 3, c: 3}]}") == {"a": "1", "b": "2", "c": "3"}


def test_merging_many_mappings_costs_about_as_much_as_listing_them():
    def cpu_seconds(key):
        text = f"{key}: [{', '.join(f'{{k{n}: v}}' for n in range(20_000))}]"
        began_at = time.process_time()
        from_yaml(text)
        return time.process_time() - began_at

    assert cpu_seconds("<<") < 4 * cpu_seconds("list")


TEXTS = st.text(st.characters(codec="utf-8"), max_size=8)
TREES = st.recursive(
    TEXTS,
    lambda trees: st.lists(trees) | st.dictionaries(TEXTS.filter(lambda key: key != "<<"), trees),
    max_leaves=8,
)


@given(TREES)
def test_both_syntaxes_give_back_any_tree_of_text(tree):
    assert from_yaml(yaml.safe_dump(tree)) == from_json(json.dumps(tree)) == tree


@given(st.text("[]{}:,-&*<!?|>'\"#a \n", max_size=30))
def test_any_text_is_read_or_refused(text):
    try:
        json.dumps(from_yaml(text))
    except ValueError as refusal:
        assert "line" in str(refusal) or "documents" in str(refusal)  # noqa: PT017


def test_the_schema_accepts_good_files_and_finds_mistakes():
    schema = json.loads(SCHEMA.read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)

    for text in (AS_TYPED, CYCLE, (ROOT / "examples/pipeline/jobs.yaml").read_text()):
        validator.validate(yaml.safe_load(text.replace("~, null, ", "")))
    for job in ({"cpu": 1}, {"cpus": 0}, {"command": "ls"}, {"launch": "all"}, {"after": [[]]}):
        assert not validator.is_valid({"jobs": [job]})
