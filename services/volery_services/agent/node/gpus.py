"""Finds the GPUs that a node offers, by the names that `CUDA_VISIBLE_DEVICES` takes."""

import ctypes
import itertools
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from volery.errors import VoleryError

if TYPE_CHECKING:
    from volery_services.agent.node.nvml import Card

VISIBLE = "CUDA_VISIBLE_DEVICES"

_NAME = re.compile(r"\d+|(GPU|MIG)-\S+", re.ASCII)


def find(declared: int | None) -> list[str]:
    return [] if declared == 0 else offered(_cards(), os.environ.get(VISIBLE), declared)


def offered(cards: "list[Card] | None", visible: str | None, declared: int | None) -> list[str]:
    """Return the devices to offer, given NVML's cards, the agent's own variable and `--gpus`."""
    if visible is not None:
        devices = list(dict.fromkeys(_listed(visible, cards)))
    elif cards is not None:
        devices = [device for card in cards for device in card.devices]
    else:
        devices = [str(index) for index in range(declared or 0)]
    if declared is not None and declared > len(devices):
        source = "NVML finds" if visible is None else f"{VISIBLE} allows"
        raise VoleryError("invalid", f"--gpus: {declared} is more than the {len(devices)} {source}")
    return devices[:declared]


def _cards() -> "list[Card] | None":
    """Return NVML's cards, or None without a driver, in which case its 3 MB are not imported."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    from volery_services.agent.node import nvml

    return nvml.discover()


def _listed(visible: str, cards: "list[Card] | None") -> Iterator[str]:
    """Yield the devices in `visible`. As in CUDA, the list ends at the first invalid name."""
    for name in itertools.takewhile(_NAME.fullmatch, map(str.strip, visible.split(","))):
        if cards is None or name.startswith("MIG-"):
            yield name
        elif name.isdigit() and int(name) < len(cards):
            yield from cards[int(name)].devices
        elif len(matches := [card for card in cards if card.uuid.startswith(name)]) == 1:
            yield from matches[0].devices
        else:
            return
