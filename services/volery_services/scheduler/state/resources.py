"""What nodes offer and ranks take, as whole numbers by kind, so that all sums are exact."""

from collections.abc import Mapping

from volery import limits
from volery.messages.profile import StoredProfile
from volery.messages.stored_job import JobFields
from volery.units import Rate, Size

Amounts = Mapping[str, int]

CPUS, MEMORY, GPUS, DISK, BANDWIDTH, RANKS = "cpus", "memory", "gpus", "disk", "bandwidth", "ranks"
_NAMED = "="  # Keeps a counter that is named "cpus" apart from the CPUs.


def asked_by(spec: JobFields) -> Amounts:
    """For each rank. Kinds that it takes none of are left out."""
    return _amounts(
        spec.millicpus, spec.memory, spec.gpus, spec.disk, spec.bandwidth, 1, spec.resource
    )


def offered_by(node: StoredProfile) -> Amounts:
    sizes = (node.millicpus, node.memory_bytes, node.gpus, node.disk_bytes, node.bandwidth)
    return _amounts(*sizes, limits.RANKS_PER_NODE, node.resources)


def ranks_within(room: Amounts, asked: Amounts) -> int:
    ranks = limits.RANKS_PER_NODE
    for kind, amount in asked.items():
        if (fitting := room.get(kind, 0) // amount) < ranks:
            ranks = fitting
    return ranks if ranks > 0 else 0


def add(room: dict[str, int], amounts: Amounts, times: int = 1) -> None:
    for kind, amount in amounts.items():
        room[kind] = room.get(kind, 0) + times * amount


def lacking(room: Amounts, asked: Amounts) -> str | None:
    """The first kind of which there is too little for one rank."""
    return next((kind for kind, amount in asked.items() if room.get(kind, 0) < amount), None)


def is_idle(room: Amounts) -> bool:
    return room[RANKS] == limits.RANKS_PER_NODE


def fullness(offered: Amounts, free: Amounts, asked: Amounts, *, with_rank: bool) -> float:
    """In the scarcest of the kinds that a rank asks for."""
    emptiness = 1.0
    for kind, amount in asked.items():
        if (part := (free[kind] - with_rank * amount) / offered[kind]) < emptiness:
            emptiness = part
    return 1 - emptiness


def in_cpus(asked: Amounts, offered: Amounts) -> float:
    """The largest part of the node that a rank takes, as that part of its CPUs."""
    largest = 0.0
    for kind, amount in asked.items():
        if (part := amount / offered.get(kind, amount)) > largest and kind != RANKS:
            largest = part
    return round(largest * offered[CPUS]) / 1000


def is_special(kind: str) -> bool:
    """Whether few nodes have it, so that they are best left to the jobs that need it."""
    return kind == GPUS or kind.startswith(_NAMED)


def named(amounts: Amounts) -> dict[str, int]:
    return {kind[1:]: amount for kind, amount in amounts.items() if kind.startswith(_NAMED)}


def describe(kind: str, amount: int) -> str:
    if kind == CPUS:
        return f"{amount / 1000:g} CPU{'s' * (amount != 1000)}"
    if kind == GPUS:
        return f"{amount} GPU{'s' * (amount != 1)}"
    if kind in (MEMORY, DISK):
        return f"{Size(amount)} of {kind}"
    return f"{Rate(amount)} of {kind}" if kind == BANDWIDTH else f"{amount} {kind.lstrip(_NAMED)}"


def _amounts(
    cpus: int, memory: int, gpus: int, disk: int, bandwidth: int, ranks: int, counters: Amounts
) -> Amounts:
    amounts = {GPUS: gpus, **{_NAMED + name: count for name, count in counters.items()}}
    amounts |= {CPUS: cpus, MEMORY: memory, DISK: disk, BANDWIDTH: bandwidth, RANKS: ranks}
    return {kind: int(amount) for kind, amount in amounts.items() if amount}
