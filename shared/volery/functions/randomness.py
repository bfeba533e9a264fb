"""Pickles random generators so that batches do not all draw the same numbers.

A process-wide generator, such as the one behind `random.random`, is pickled as a reference to the
task's own. One that the user made is reseeded wherever it would repeat, with a seed drawn from the
original. So the original advances, as it would with local calls, and a seeded program stays
reproducible. Every task loads this module, so it does not import numpy or torch.
"""

import hashlib
import pickle
import pkgutil
import random
import sys
import warnings
from collections import OrderedDict
from typing import Any

import cloudpickle

Reduction = tuple[object, tuple[object, ...]]

_PROCESS_WIDE = ("random:_inst", "numpy.random.mtrand:_rand", "torch:default_generator")
_GENERATOR_TYPES = (
    *("random:Random", "torch:Generator"),
    *("numpy.random:BitGenerator", "numpy.random:RandomState"),
)
_MAX_TRACKED = 10_000
_REMEDY = "for the same numbers as here, pass each call a seed or a generator of its own"

first_call = 0
"""In a task, the runner sets this to the number of the call that is being unpickled."""


class GeneratorPickler:
    """Decides how the generators in the calls of one `map` or one executor are pickled."""

    def __init__(self) -> None:
        self._sent: OrderedDict[int, tuple[object, bytes]] = OrderedDict()
        """By `id`, each generator seen in an argument, and a digest of its state at that time."""

    def reduce(self, value: object, *, is_in_function: bool) -> Reduction | None:
        """Return how to pickle a generator, or None if the value is to be pickled as usual."""
        if not _is_generator(value):
            return None
        if name := _process_wide_name(value):
            return pkgutil.resolve_name, (name,)
        if isinstance(value, random.SystemRandom):
            return type(value), ()
        state = cloudpickle.dumps(value)
        if is_in_function:
            _warn(f"the function holds a {_name(value)}, so each batch gets one with a new seed")
            return _reseeded_for_batch, (state, _draw_seed(value))
        reduction = None
        if self._sent.pop(id(value), (None, b""))[1] == _digest(state):
            _warn(f"several calls share one {_name(value)}, so all but the first get a new seed")
            reduction = _reseeded, (state, _draw_seed(value))
            state = cloudpickle.dumps(value)
        self._sent[id(value)] = value, _digest(state)
        if len(self._sent) > _MAX_TRACKED:
            self._sent.popitem(last=False)
        return reduction


def _is_generator(value: object) -> bool:
    return any(isinstance(value, kind) for name in _GENERATOR_TYPES if (kind := _if_loaded(name)))


def warn_of_seeded_modules(package: str) -> None:
    """Warn of generators in a package's globals, which each batch creates and seeds on import."""
    for name in [it for it in list(sys.modules) if it.partition(".")[0] == package]:
        for variable, value in list(getattr(sys.modules.get(name), "__dict__", {}).items()):
            generator = value.bit_generator if _is_a(value, "numpy.random:Generator") else value
            if _is_generator(generator) and not _process_wide_name(generator):
                _warn(f"if {name}.{variable} has a fixed seed, each batch draws the same numbers")


# Stored pickles refer to the next two functions by name, so do not rename or move them.
def _reseeded_for_batch(state: bytes, seed: int) -> object:
    return _reseeded(state, int.from_bytes(_digest(b"%d %d" % (seed, first_call))[:8]))


def _reseeded(state: bytes, seed: int) -> object:
    generator: Any = pickle.loads(state)
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif _is_a(generator, "torch:Generator"):
        generator.manual_seed(seed)
    elif _is_a(generator, "numpy.random:RandomState"):
        return type(generator)(type(generator._bit_generator)(seed))
    else:
        return type(generator)(seed)
    return generator


def _draw_seed(generator: Any) -> int:
    if isinstance(generator, random.Random):
        return generator.getrandbits(64)
    if _is_a(generator, "torch:Generator"):
        torch = sys.modules["torch"]
        empty = torch.empty((), dtype=torch.int64, device=generator.device)
        return int(empty.random_(generator=generator))
    if _is_a(generator, "numpy.random:RandomState"):
        return int.from_bytes(generator.bytes(8))
    return int.from_bytes(sys.modules["numpy.random"].Generator(generator).bytes(8))


def _process_wide_name(generator: object) -> str | None:
    return next((name for name in _PROCESS_WIDE if _if_loaded(name) is generator), None)


def _is_a(value: object, name: str) -> bool:
    return isinstance(value, _if_loaded(name) or ())


def _if_loaded(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(sys.modules.get(module), attribute, None)


def _name(generator: object) -> str:
    return f"random generator ({type(generator).__name__})"


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _warn(cause: str) -> None:
    warnings.warn(f"{cause}; {_REMEDY}", RuntimeWarning, stacklevel=1)
