"""Arithmetic on resources. Amounts are whole numbers by kind, so that all sums are exact."""

from collections.abc import Iterable, Mapping

from volery import limits
from volery.messages.profile import StoredProfile
from volery.messages.stored_job import JobFields
from volery.units import Rate, Size

Amounts = Mapping[str, int]
Asked = tuple[tuple[str, int], ...]
"""What one rank takes, as pairs of kind and amount. Unlike `Amounts`, it can be hashed."""

CPUS, MEMORY, GPUS, DISK, BANDWIDTH, RANKS = "cpus", "memory", "gpus", "disk", "bandwidth", "ranks"
_NAMED = "="  # Keeps a counter that is named "cpus" apart from the CPUs.


def asked_by(spec: JobFields) -> Asked:
    """Return the resources that each rank of the job takes, omitting kinds with amount 0."""
    sizes = (spec.millicpus, spec.memory, spec.gpus, spec.disk, spec.bandwidth)
    return tuple(_amounts(*sizes, 1, dict(sorted(spec.resource.items()))).items())


def offered_by(node: StoredProfile) -> Amounts:
    sizes = (node.millicpus, node.memory_bytes, node.gpus, node.disk_bytes, node.bandwidth)
    return _amounts(*sizes, limits.RANKS_PER_NODE, node.resources)


def ranks_within(room: Amounts, asked: Asked) -> int:
    ranks = limits.RANKS_PER_NODE
    for kind, amount in asked:
        if (fitting := room.get(kind, 0) // amount) < ranks:
            ranks = fitting
    return ranks if ranks > 0 else 0


def add(room: dict[str, int], amounts: Iterable[tuple[str, int]], times: int = 1) -> None:
    for kind, amount in amounts:
        room[kind] = room.get(kind, 0) + times * amount


def lacking(room: Amounts, asked: Asked) -> tuple[str, int] | None:
    """Return the first kind and amount of `asked` that `room` cannot cover, if any."""
    return next(((kind, amount) for kind, amount in asked if room.get(kind, 0) < amount), None)


def is_idle(room: Amounts) -> bool:
    return room[RANKS] == limits.RANKS_PER_NODE


def fullness(offered: Amounts, free: Amounts, asked: Asked, *, with_rank: bool) -> float:
    """Return the used fraction of the node's scarcest resource among those that a rank asks for."""
    emptiness = 1.0
    for kind, amount in asked:
        if (part := (free[kind] - with_rank * amount) / offered[kind]) < emptiness:
            emptiness = part
    return 1 - emptiness


def in_cpus(asked: Asked, offered: Amounts) -> float:
    """Return a rank's largest fraction of any resource of the node, times the node's CPUs."""
    largest = 0.0
    for kind, amount in asked:
        if (part := amount / offered.get(kind, amount)) > largest and kind != RANKS:
            largest = part
    return round(largest * offered[CPUS]) / 1000


def is_special(kind: str) -> bool:
    """Return whether few nodes have this resource, so that other jobs should avoid those nodes."""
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
