"""Each reader gives a result or a refusal, whatever it is given, and reads what it should."""

import contextlib
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from volery import Topology, VoleryError
from volery.files.inputs import read_requirements
from volery.files.listing import decode_listing
from volery.runtime.listening import Address
from volery.topology import matrix_file
from volery.transport.home import Credential
from volery_services.cli.hosting.settings import Settings
from volery_services.cli.jobs import trace
from volery_services.scheduler.state.policy import Policy

RECORD = "1 0 5 60 2 -1 -1 4 3600 -1 1 7 1 -1 -1 -1 -1 -1"
READERS = {
    "matrix": (matrix_file.read, "host,a,b,c\na,0,1.5,2ms\nb,1.5,0,\nc,2000,inf,0\n"),
    "triangle": (matrix_file.read, "a\nb\t1,5\nc\t2\t3\n"),
    "trace": (trace.read, f"; MaxProcs: 8\n{RECORD}\n{RECORD}\n"),
    "requirements": (lambda path: read_requirements(path, path.parent), "numpy>=2\n-c pins.txt\n"),
    "settings": (lambda path: Settings.load(path.parent), 'heartbeat = "1s"\n[shares]\nann = 2\n'),
    "credential": (Credential.read, '{"url": "nats://[::1]:4747", "user": "a", "password": "b"}'),
    "listing": (
        lambda path: decode_listing(path.read_bytes()),
        '[1, [["a", "folder", 0, ""], ["a/b", "link", 0, ".."]]]',
    ),
    "address": (lambda path: Address.parse(path.read_text("latin-1"), "--flag"), "[::1]:4780"),
    "policy": (lambda path: Policy.parse(path.read_text("latin-1")), "priority+fair+backfill"),
}
FRAGMENTS = st.sampled_from(
    [bytes([mark]) for mark in b'\0\t\n\r "#+,-./01:;=[]a{}\xff']
    + [b"", b"-r ", b"1e999", b"nan", b"null", b"9" * 5000, b"[" * 5000, "²\ufeff".encode()]
)
EDITS = st.lists(
    st.tuples(st.integers(0, 99), st.integers(0, 12), FRAGMENTS), min_size=1, max_size=4
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("input")
    (folder / "volery.toml").symlink_to("file")  # Settings are read from this name alone.
    return folder / "file"


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("examples", [20, pytest.param(100, marks=pytest.mark.slow)])
def test_a_valid_file_is_read_and_a_damaged_one_is_read_or_refused(file, kind, examples):
    @settings(max_examples=examples)
    @given(EDITS)
    def check(edits):
        read_valid_then_damaged(file, kind, edits)

    check()


def read_valid_then_damaged(file, kind, edits):
    read, sample = READERS[kind]
    file.write_bytes(content := sample.encode())
    assert read(file)

    for percent, length, fragment in edits:
        at = len(content) * percent // 100
        content = content[:at] + fragment + content[at + length :]
    file.write_bytes(content)
    with contextlib.suppress(VoleryError):
        read(file)


@given(
    rtts=st.lists(st.integers(1, 10**6), min_size=6, max_size=6),
    delimiter=st.sampled_from([",", ";", "\t", "|", " "]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_matrix_reads_back_however_it_is_saved(file, rtts, delimiter, line_end, encoding):
    matrix = np.zeros((4, 4))
    matrix[np.triu_indices(4, 1)] = rtts
    topology = Topology.from_matrix(matrix + matrix.T, list("abcd"))
    matrix_file.write(topology, written := io.StringIO())
    file.write_text(written.getvalue().replace(",", delimiter), encoding, newline=line_end)

    matrix_file.write(matrix_file.read(file), again := io.StringIO())
    assert again.getvalue() == written.getvalue()


@given(st.lists(st.tuples(*[st.integers(1, 10**6)] * 3), min_size=1, max_size=5))
def test_a_trace_gives_its_jobs_in_the_order_of_their_submission(file, jobs):
    lines = (f" {n}\t{at} 0 {run} {cpus}" + " -1" * 13 for n, (at, run, cpus) in enumerate(jobs))
    file.write_text("\r\n".join(lines))

    found = [(job.submitted_at, job.run_s, job.cpus) for job in trace.read(file).jobs]
    assert found == sorted(jobs, key=lambda job: job[0])


@given(st.ip_addresses(), st.integers(1, 65_535), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_any_address_reads_back_alone_and_in_a_credential(host, port, encoding):
    address = Address(str(host), port)
    text = json.dumps({"url": f"tls://{address}", "user": "ann", "password": "secret"})

    assert Address.parse(str(address), "--flag") == address
    assert Credential.parse(io.BytesIO(text.encode(encoding)), "-").servers == [f"tls://{address}"]
