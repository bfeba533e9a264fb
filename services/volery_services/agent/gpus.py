"""Which GPUs a node offers, each under the name that `CUDA_VISIBLE_DEVICES` takes."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pynvml
import structlog

from volery.errors import VoleryError

log = structlog.get_logger()

VISIBLE = "CUDA_VISIBLE_DEVICES"

_NAME = re.compile(r"\d+|(GPU|MIG)-\S+", re.ASCII)


class Card(NamedTuple):
    uuid: str
    devices: list[str]
    """What programs can run on: the card itself, or under MIG its instances."""


def find(declared: int | None) -> list[str]:
    return [] if declared == 0 else offered(discover(), os.environ.get(VISIBLE), declared)


def offered(cards: list[Card] | None, visible: str | None, declared: int | None) -> list[str]:
    """Choose from NVML's cards, if it answered, by the agent's own variable and `--gpus`."""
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


def discover() -> list[Card] | None:
    """None on a machine whose driver is absent or does not answer."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            log.warning("cannot look for GPUs", cause=str(error))
        return None
    try:
        return [_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()


def _listed(visible: str, cards: list[Card] | None) -> Iterator[str]:
    """As in CUDA, the list ends at the first name that is no device's, such as `-1`."""
    for name in itertools.takewhile(_NAME.fullmatch, map(str.strip, visible.split(","))):
        if cards is None or name.startswith("MIG-"):
            yield name
        elif name.isdigit() and int(name) < len(cards):
            yield from cards[int(name)].devices
        elif len(matches := [card for card in cards if card.uuid.startswith(name)]) == 1:
            yield from matches[0].devices
        else:
            return


def _card(index: int) -> Card:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        return Card(uuid, list(_instances(handle)) if _is_divided(handle) else [uuid])
    except pynvml.NVMLError as error:
        log.warning("left out a GPU", index=index, cause=str(error))
        return Card("", [])


def _is_divided(handle: Any) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return False


def _instances(handle: Any) -> Iterator[str]:
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with contextlib.suppress(pynvml.NVMLError_NotFound):
            instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
            yield pynvml.nvmlDeviceGetUUID(instance)
