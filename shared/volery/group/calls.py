"""Describes a collective call, so that ranks can check that they agree before any data moves."""

import json
from typing import NamedTuple, Self


class Operand(NamedTuple):
    """Describes the value that a rank contributes to a reduction."""

    shape: list[int] | None = None
    dtype: str | None = None
    chunks: int = 1
    elementwise: bool = False
    """Whether the value is an array that can be split anywhere and reduced piece by piece."""


class CallSignature(NamedTuple):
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
    """The reduction's operand. A root that takes no part has None, and learns it from others."""

    def participants(self, size: int) -> list[int]:
        """Return the ranks that receive a share or contribute a value."""
        return [rank for rank in range(size) if self.root_takes_part or rank != self.root]

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        call = cls(*json.loads(data))
        return call._replace(operand=call.operand and Operand(*call.operand))


def disagreement(calls: dict[int, CallSignature]) -> str | None:
    """Return a message that names the first difference among these ranks' calls, or None."""
    first_seen: dict[str, tuple[int, object]] = {}
    for rank, call in sorted(calls.items()):
        for field, value in _compared_fields(call).items():
            other, theirs = first_seen.setdefault(field, (rank, value))
            if value != theirs:
                return (
                    f"ranks disagree about the {field}: "
                    f"{_show(theirs)} on rank {other}, {_show(value)} on rank {rank}"
                )
    return None


def _compared_fields(call: CallSignature) -> dict[str, object]:
    fields = call._asdict()
    if operand := fields.pop("operand"):
        fields["shape"] = "no array" if operand.shape is None else tuple(operand.shape)
        fields["dtype"] = operand.dtype
        fields["number of chunks"] = operand.chunks
        fields["kind of array"] = "plain" if operand.elementwise else "a subclass"
    return fields


def _show(value: object) -> str:
    return "the default" if value is None else str(value)
