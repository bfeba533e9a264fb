"""Compares every collective operation with plain numpy, on real connections."""

import collections
import contextlib
import functools
import operator
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

from tests.unit.volery.group.gangs import RACKS, Threads
from volery.group import Spec, frames, join

PLACEMENTS = [
    ["a1"],
    ["a1", "b1"],
    ["a1", "a1", "a1"],
    ["a1", "b1", "a2", "b2"],
    ["b2", "a1", "b1", "a2", "a1", "b2", "elsewhere"],
]
DTYPES = st.sampled_from(["i1", "u2", "i8", "f4", "f8", "c16", ">i4"]).map(np.dtype)
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=11)
ROWS = arrays.array_shapes(min_dims=1, max_dims=2, min_side=0, max_side=23)

same = functools.partial(assert_array_equal, strict=True)


def examples(test):
    """Run a property test with tiny pieces, so that small arrays cross piece boundaries too."""
    return mock.patch.object(frames, "PIECE_BYTES", 48)(settings(max_examples=60)(test))


@pytest.fixture(scope="module")
def groups():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Threads(hosts, RACKS)) for hosts in PLACEMENTS]


class Case:
    def __init__(self, groups, data):
        self._draw = data.draw
        self.ranks = groups[data.draw(st.integers(0, len(groups) - 1), label="placement")]
        self.size = len(self.ranks.groups)
        self.root = data.draw(st.integers(0, self.size - 1), label="root")
        takes_part = self.size == 1 or data.draw(st.booleans(), label="root takes part")
        routing = data.draw(st.sampled_from([None, "tree", "flat"]), label="routing")
        self.spec = Spec(root=self.root, root_takes_part=takes_part, routing=routing)
        self.participants = [rank for rank in range(self.size) if takes_part or rank != self.root]
        self._random = np.random.default_rng(data.draw(st.integers(0, 99), label="seed"))

    def array(self, shape, dtype):
        """Return an array in a random layout. It holds small integers, so sums are exact."""
        array = np.asarray(self._random.integers(0, 4, shape)).astype(dtype)
        layouts = [array, array.copy("F"), np.asarray(np.flip(array), dtype)]
        return layouts[self._draw(st.integers(0, 2), label="layout")]

    def operands(self, shapes):
        shape, dtype = self._draw(shapes, label="shape"), self._draw(DTYPES, label="dtype")
        return [
            self.array(shape, dtype) if r in self.participants else None for r in range(self.size)
        ]

    def cut(self, whole):
        """Draw `counts` and `order`, and return them with the part that each rank should get."""
        order = self._draw(st.none() | st.permutations(self.participants), label="order")
        cuts = len(self.participants) - 1
        marks = st.lists(st.integers(0, len(whole)), min_size=cuts, max_size=cuts).map(sorted)
        marks = self._draw(st.none() | marks, label="marks")
        parts = np.array_split(whole, len(self.participants) if marks is None else marks)
        counts = None if marks is None else [len(part) for part in parts]
        owed = dict(zip(order or self.participants, parts, strict=True))
        return {"counts": counts, "order": order}, [
            owed.get(r, whole[:0]) for r in range(self.size)
        ]

    def on_root(self, results):
        assert all(result is None for rank, result in enumerate(results) if rank != self.root)
        return results[self.root]


@examples
@given(data=st.data(), shape=SHAPES, dtype=DTYPES)
def test_broadcast(groups, data, shape, dtype):
    case = Case(groups, data)
    value = case.array(shape, dtype)

    for got in case.ranks.run(
        lambda g: g.broadcast(value if g.rank == case.root else None, case.spec)
    ):
        same(got, value)


@examples
@given(data=st.data(), shape=ROWS, dtype=DTYPES, as_list=st.booleans())
def test_scatter(groups, data, shape, dtype, as_list):
    case = Case(groups, data)
    whole = case.array(shape, dtype)
    cut, owed = case.cut(whole)
    items = whole.tolist() if as_list else whole

    got = case.ranks.run(
        lambda g: g.scatter(items if g.rank == case.root else None, case.spec, **cut)
    )

    for share, expected in zip(got, owed, strict=True):
        if as_list:
            assert share == expected.tolist()
        else:
            same(share, expected)


@examples
@given(data=st.data())
def test_gather_and_allgather(groups, data):
    case = Case(groups, data)
    values = [case.array(data.draw(SHAPES), data.draw(DTYPES)) for _ in range(case.size)]

    gathered = case.on_root(case.ranks.run(lambda g: g.gather(values[g.rank], case.spec)))
    everywhere = case.ranks.run(lambda g: g.allgather(values[g.rank], case.spec))

    for got in [gathered, *everywhere]:
        for value, rank in zip(got, case.participants, strict=True):
            same(value, values[rank])


@examples
@given(
    data=st.data(),
    function=st.sampled_from([None, np.add, np.multiply, np.maximum, lambda a, b: a + b]),
)
def test_reduce_and_allreduce(groups, data, function):
    case = Case(groups, data)
    values = case.operands(SHAPES)
    before = [np.copy(value) for value in values]
    spec = case.spec | Spec(reduce=function)
    with np.errstate(over="ignore"):
        expected = functools.reduce(
            function or np.add, [values[rank] for rank in case.participants]
        )

    reduced = case.on_root(case.ranks.run(lambda g: g.reduce(values[g.rank], spec)))
    everywhere = case.ranks.run(lambda g: g.allreduce(values[g.rank], spec))

    for got in [reduced, *everywhere]:
        same(got, expected)
    for rank in case.participants:
        same(values[rank], before[rank])


@examples
@given(data=st.data())
def test_reduce_scatter(groups, data):
    case = Case(groups, data)
    values = case.operands(ROWS)
    cut, owed = case.cut(functools.reduce(np.add, [values[rank] for rank in case.participants]))

    got = case.ranks.run(lambda g: g.reduce_scatter(values[g.rank], case.spec, **cut))

    for share, expected in zip(got, owed, strict=True):
        same(share, expected)


class Columns:
    def split(self, matrix):
        return list(matrix.T)

    def join(self, columns):
        return np.array(columns).T


@examples
@given(data=st.data(), width=st.integers(1, 4))
def test_every_operator_gives_the_same_through_a_chunker(groups, data, width):
    case = Case(groups, data)
    values = [case.array((5, width), "i8") for _ in range(case.size)]
    names = ["broadcast", "scatter", "gather", "allgather", "reduce", "allreduce", "reduce_scatter"]
    name = data.draw(st.sampled_from(names))

    def call(spec):
        return case.ranks.run(lambda g: getattr(g, name)(values[g.rank], spec))

    np.testing.assert_equal(call(case.spec | Spec(chunker=Columns())), call(case.spec))


@examples
@given(data=st.data())
def test_other_values_are_folded_in_rank_order_whatever_the_route(groups, data):
    case = Case(groups, data)

    got = case.ranks.run(lambda g: g.allreduce([g.rank], case.spec))

    assert got == [case.participants] * case.size


def test_a_function_of_whole_arrays_is_given_whole_arrays(groups):
    matrices = np.random.default_rng(0).integers(0, 3, (7, 6, 6))

    for got in groups[-1].run(lambda g: g.allreduce(matrices[g.rank], reduce=np.matmul)):
        same(got, np.linalg.multi_dot(matrices))


def test_plain_values_need_no_settings(groups):
    def program(group):
        part = group.scatter(list("abcdefghij") if group.rank == 0 else None)
        words = group.allreduce(collections.Counter(["all", *part[:1]]))
        return part, words, group.allreduce(0.5), group.allreduce(group.rank, reduce=max)

    parts, words, halves, highest = zip(*groups[3].run(program), strict=True)

    assert ["".join(part) for part in parts] == ["abc", "def", "gh", "ij"]
    assert words == ({"all": 4, "a": 1, "d": 1, "g": 1, "i": 1},) * 4
    assert (halves, highest) == ((2.0,) * 4, (3,) * 4)


def test_a_sum_has_the_same_bits_whoever_comes_first_and_whatever_was_measured():
    random = np.random.default_rng(1)
    values = (random.normal(size=(7, 300_000)) * 10.0 ** random.integers(-9, 9, (7, 1))).astype(
        "f4"
    )
    sums = set()
    for arrivals, links in [(range(7), RACKS), (reversed(range(7)), [])]:
        with Threads(PLACEMENTS[-1], links) as ranks:
            calls = ranks.start(lambda g: g.allreduce(values[g.rank]), arrivals)
            sums |= {call.result().tobytes() for call in calls}
            flat = ranks.run(lambda g: g.allreduce(values[g.rank], routing="flat"))

    assert len(sums) == 1
    assert {total.tobytes() for total in flat} == {functools.reduce(operator.add, values).tobytes()}
    assert flat[0].tobytes() not in sums, "these values should show a change of order"


@pytest.mark.parametrize("routing", ["tree", "flat"])
def test_values_far_larger_than_the_sockets_buffers(routing):
    whole = np.arange(3_000_001)

    def program(group):
        spec = Spec(root=3, routing=routing)
        part = group.scatter(whole, spec)
        same(np.concatenate(group.allgather(part, spec)), whole)
        same(group.broadcast(whole if group.rank == 3 else None, spec), whole)
        same(group.allreduce(whole, spec), 4 * whole)

    with Threads(PLACEMENTS[3], RACKS) as ranks:
        ranks.run(program)


def test_a_barrier_holds_everyone_until_the_last_arrives(groups):
    arrived = []

    def program(group):
        arrived.append(group.rank)
        group.barrier()
        return len(arrived)

    assert groups[-1].run(program) == [7] * 7


def test_outside_a_job_the_group_is_this_process_alone():
    with join() as group:
        part = group.scatter(range(5))

        assert (group.rank, group.size, part) == (0, 1, range(5))
        assert group.gather(part) == [part]
        assert group.allreduce(sum(part)) == 10
