"""The small parts that a scheduling policy is made of."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Policy:
    parts: frozenset[str]

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(frozenset(text.split("+")))
