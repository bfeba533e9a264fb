"""A scheduling policy: first come, first served, plus any of a few independent options."""

from dataclasses import dataclass, fields
from typing import Self

from volery.errors import VoleryError

_PRESETS = {
    "fcfs": (),
    "spread": (),
    "easy": ("backfill",),
    "default": ("priority", "preempt", "fair", "short", "backfill"),
}


@dataclass(frozen=True, slots=True)
class Policy:
    priority: bool = False
    """Higher priorities go first, and lower ones catch up as they wait."""
    preempt: bool = False
    """A job that does not fit evicts preemptible ones of lower priority."""
    fair: bool = False
    """Users who have had less than their share lately go first."""
    short: bool = False
    """Shorter jobs go first. One with no time limit is estimated from its user's recent tasks."""
    backfill: bool = False
    """A job may overtake one that does not fit yet, if that does not delay the other."""
    pack: bool = False
    """Tasks go to the fullest nodes that have room, not the emptiest."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse presets and options joined by `+`, as in `default` or `priority+fair+backfill`."""
        parts = [field.name for field in fields(cls)]
        words = [word.strip() for word in text.lower().split("+")]
        for word in words:
            if word not in _PRESETS and word not in parts:
                known = ", ".join([*_PRESETS, *parts])
                raise VoleryError("invalid", f"policy: {word!r:.40} is none of {known}")
        if {"pack", "spread"} <= set(words):
            raise VoleryError("invalid", "policy: pack cannot be combined with spread")
        chosen = {part for word in words for part in _PRESETS.get(word, (word,))}
        if "preempt" in chosen:
            chosen.add("priority")  # Otherwise evicted tasks would take their nodes back.
        return cls(**dict.fromkeys(chosen, True))
