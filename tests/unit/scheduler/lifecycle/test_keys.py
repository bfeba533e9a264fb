"""A key gives the same job for a resend, and never for a different job."""

import pytest

from volery import VoleryError

JOB = {"command": ["echo", "A"], "key": "k", "env": {"RATE": "1"}, "files": "a" * 64}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"command": ["echo", "B"]}, "command"),
        ({"env": {"RATE": "2"}}, "the variable RATE"),
        ({"env": {"RATE": "1", "PATH": "/opt"}}, "the variable PATH"),
        ({"files": "b" * 64}, "files"),
        ({"array": "1-2", "memory": "1G"}, "memory, array"),
    ],
)
def test_another_job_with_the_same_key_is_a_conflict(cluster_of, change, named):
    bench = cluster_of("a")
    first = bench.submit(**JOB)

    with pytest.raises(
        VoleryError, match=f"job {first} has this key, and differs in {named};"
    ) as no:
        bench.submit(**JOB | change)

    assert (no.value.code, list(bench.state.jobs)) == ("conflict", [first])


def test_a_resend_from_another_machine_and_login_gives_the_same_job(cluster_of):
    def sent_from(place, umask):
        login = {"RATE": "1", "PWD": place, "SSH_TTY": place, "PATH": place}
        here = {"submit_dir": place, "submit_path": place, "umask": umask, "env": login}
        return JOB | here | {"locale": {"LANG": place}, "file_attributes": f"{umask:064}"}

    bench = cluster_of("a")
    exact = {"time": "1h0.25s", "memory": "1.5G", "stored_lines": {"digest": "c" * 64, "count": 2}}
    first = bench.submit(**sent_from("/home/ann", 0o22), **exact)
    bench.restart()

    assert bench.submit(**sent_from("/srv", 0o77), **exact) == first


def test_a_graph_with_a_changed_job_is_a_conflict_and_adds_nothing(cluster_of):
    bench = cluster_of("a")
    jobs = [{"name": "a", "script": "one"}, {"name": "b", "script": "two", "after": ["a"]}]
    ids = bench.ask("graph", jobs=jobs, key="k").ids
    assert bench.ask("graph", jobs=jobs, key="k", submit_dir="/other").ids == ids

    with pytest.raises(VoleryError, match=r"job b: key: .* differs in script"):
        bench.ask("graph", jobs=[jobs[0], jobs[1] | {"script": "three"}, {"script": "4"}], key="k")
    assert list(bench.state.jobs) == ids
