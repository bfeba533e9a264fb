import collections
import dataclasses
import datetime
import math
import pathlib
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from pydantic import BaseModel, Field, SecretStr

from tests.unit.volery.group.gangs import Threads
from volery import VoleryError
from volery.group import Spec
from volery.group.codecs import packing_for

KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
LEAVES = (
    KEYS
    | st.floats()
    | st.complex_numbers()
    | st.builds(range, st.integers(), st.integers())
    | st.builds(bytearray, st.binary())
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS | st.tuples(KEYS), inner)
        | st.sets(KEYS, max_size=1)
        | st.lists(KEYS).map(collections.Counter)
    ),
    max_leaves=5,
)


class Sample(BaseModel):
    taken: datetime.date = Field(alias="on")
    weights: list[float]


class Digits:
    def encode(self, number):
        return b"%d" % number

    def decode(self, data):
        return int(data)


SAMPLE = Sample(on="2020-02-29", weights=[0.1])


def sent(value, codec=None):
    packing = packing_for(codec)
    return packing.unpack([memoryview(bytearray(buffer)) for buffer in packing.pack(value)])


@given(VALUES)
def test_plain_values_come_back_with_their_types(value):
    assert repr(sent(value)) == repr(value)


@given(
    arrays.arrays(arrays.nested_dtypes(max_leaves=4), arrays.array_shapes(min_dims=0, min_side=0)),
    st.sampled_from([None, "numpy"]),
)
def test_any_array_comes_back_in_any_layout(array, codec):
    for view in (array, array.T, array[..., ::2] if array.ndim else array):
        got = sent(view, codec)

        assert (got.shape, got.dtype, got.tobytes()) == (view.shape, view.dtype, view.tobytes())


class Rate(BaseModel):
    pass


class Decaying(Rate):
    factor: float


class Run(BaseModel, extra="allow"):
    loss: float | None = None
    rate: Rate = Rate()
    notes: dict = {}
    _steps: int = 0


class Login(BaseModel):
    password: SecretStr


@pytest.mark.parametrize("codec", [None, Run])
def test_a_model_keeps_what_its_json_would_lose(codec):
    run = Run(loss=math.nan, rate=Decaying(factor=math.inf), notes={1: (2, 3)}, more=b"\xff")
    run._steps = 7

    got = sent(run, codec)

    assert (repr(got), got._steps, got.model_fields_set) == (repr(run), 7, run.model_fields_set)


def test_a_number_may_have_more_digits_than_python_will_print():
    huge = math.factorial(2000)

    assert sent([huge, {-huge: range(huge)}]) == [huge, {-huge: range(huge)}]


@pytest.mark.parametrize(
    ("codec", "value"), [("bytes", np.ones(2)), ("numpy", [1.0]), (Sample, {"weights": []})]
)
def test_a_codec_for_one_type_takes_no_other(codec, value):
    with pytest.raises(VoleryError, match="the codec takes"):
        sent(value, codec)


def test_arrays_and_models_travel_inside_other_values():
    got = sent({"step": np.float32(0.5), "layers": [np.eye(2)], "sample": SAMPLE})

    assert (got["step"], type(got["step"]), got["sample"]) == (0.5, np.float32, SAMPLE)
    assert got["layers"][0].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("codec", [None, "numpy", "pickle"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_an_array_is_not_copied(codec, order):
    array, packing = np.ones((30, 20), order=order), packing_for(codec)

    assert np.shares_memory(packing.unpack(packing.pack(array)), array)


def test_a_rank_needs_memory_for_its_result_and_little_else():
    array = np.ones(32 << 20, np.uint8)
    with Threads(["a", "b", "c", "d"]) as ranks:
        for operation, results in [("broadcast", 3), ("scatter", 0.75), ("allreduce", 4)]:
            tracemalloc.start()
            ranks.run(lambda g, name=operation: getattr(g, name)(array, routing="tree"))
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()

            assert results <= peak / array.nbytes < results + 0.5


@pytest.mark.parametrize(
    "value",
    [
        pathlib.PurePath("a"),
        [{"deep": ...}],
        np.array([None]),
        np.ma.array([1, 2], mask=[0, 1]),
        collections.OrderedDict(a=1),
        Login(password="hidden"),
        np.zeros(1, "i4,f8")[["f1", "f0"]],
    ],
    ids=repr,
)
def test_only_pickle_takes_anything_and_only_when_asked(value):
    with pytest.raises(VoleryError, match=r"cannot send .* codec='pickle'"):
        sent(value)

    assert str(sent(value, "pickle")) == str(value)


@pytest.mark.parametrize(
    ("codec", "items"),
    [
        (Digits(), [1, 22, 333]),
        (Sample, [SAMPLE] * 3),
        ("bytes", [b"", b"a", b"\xff"]),
        ("json", [{"a": None}, "\N{BIRD}", 3]),
    ],
)
def test_a_codec_for_one_value_also_scatters_a_list_of_them(codec, items):
    def program(group):
        return group.scatter(items, codec=codec), group.broadcast(items[1], codec=codec)

    with Threads(4) as ranks:
        assert ranks.run(program) == [(items[rank : rank + 1], items[1]) for rank in range(4)]


def test_the_root_sees_what_a_lossy_codec_gives_the_others():
    with Threads(2) as ranks:
        assert ranks.run(lambda g: g.broadcast({1: (2,)}, codec="json")) == [{"1": [2]}] * 2


def test_specs_merge_unless_they_conflict():
    spec = Spec(root=0, codec="json") | Spec(root=0, reduce=max)

    assert spec == Spec(root=0, codec="json", reduce=max)
    with pytest.raises(VoleryError, match="root is set twice: to 0 and to 1"):
        spec | Spec(root=1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.root = 1


@pytest.mark.parametrize(
    "setting",
    [
        {"root": -1},
        {"root": "0"},
        {"root_takes_part": "no"},
        {"routing": "ring"},
        {"codec": "yaml"},
        {"codec": Digits},
        {"reduce": "max"},
        {"reduce": sum},
        {"reduce": np.max},
        {"chunker": 4096},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(VoleryError, match=f"^{next(iter(setting))}: expected"):
        Spec(**setting)
