"""What a rank says it is about to do. All must say the same before any data moves."""

import json
from typing import NamedTuple, Self


class Operand(NamedTuple):
    """What a rank brings to a reduction."""

    shape: list[int] | None = None
    dtype: str | None = None
    chunks: int = 1
    elementwise: bool = False
    """It is an array that may be cut anywhere, and reduced piece by piece."""


class Call(NamedTuple):
    operation: str
    root: int = 0
    routing: str = "tree"
    root_takes_part: bool = True
    codec: str | None = None
    chunker: str | None = None
    reduce: str | None = None
    counts: str | None = None
    order: str | None = None
    operand: Operand | None = None
    """None from a root that takes no part, which learns it from the others."""

    def takers(self, size: int) -> list[int]:
        """The ranks that get a share or bring a value."""
        return [rank for rank in range(size) if self.root_takes_part or rank != self.root]

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        call = cls(*json.loads(data))
        return call._replace(operand=call.operand and Operand(*call.operand))


def disagreement(calls: dict[int, Call]) -> str | None:
    """The first difference among the calls of these ranks, in words."""
    first_said: dict[str, tuple[int, object]] = {}
    for rank, call in sorted(calls.items()):
        for term, value in _terms(call).items():
            other, theirs = first_said.setdefault(term, (rank, value))
            if value != theirs:
                return (
                    f"ranks disagree about the {term}: "
                    f"{_show(theirs)} on rank {other}, {_show(value)} on rank {rank}"
                )
    return None


def _terms(call: Call) -> dict[str, object]:
    terms = call._asdict()
    if operand := terms.pop("operand"):
        terms["shape"] = "no array" if operand.shape is None else tuple(operand.shape)
        terms["dtype"] = operand.dtype
        terms["number of chunks"] = operand.chunks
        terms["kind of array"] = "plain" if operand.elementwise else "a subclass"
    return terms


def _show(value: object) -> str:
    return "the default" if value is None else str(value)
