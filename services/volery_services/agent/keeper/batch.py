"""Runs an order's followers straight after it, for as long as each is quick and leaves no trace.

The agent hears nothing until the sprint has **settled**. Its last task is then an ordinary rank,
running or ended. Those before it have **passed**, and those after it never begin.
"""

import os
import stat

from volery_services.agent.keeper import files
from volery_services.agent.keeper.bounds import has_residue

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Order = dict[str, Any]

LONGEST_S = 0.2
LONGEST_TASK_S = 0.05

_PRIVATE_FOLDER = stat.S_IFDIR | 0o700


class Sprint:
    def __init__(self, order: "Order", folder: str, lease_until: float, now: float) -> None:
        self.lease_until = lease_until
        self.passed: list[dict[str, object]] = []
        self.is_settled = not order.get("followers")
        self.settle_at = now + LONGEST_TASK_S
        self._order = order
        self._folder = folder
        self._last_start_at = min(now + LONGEST_S, lease_until)

    def advance(self, end: dict[str, object] | None, now: float) -> "Order | None":
        """Given the present task's end so far, the next order, if it is time for that."""
        if end is None:
            self.is_settled = now >= self.settle_at
            return None
        place = len(self.passed)
        is_in_time = place < len(self._order["followers"]) and now < self._last_start_at
        if not (is_in_time and end["cause"] == "exit" and self._make_way(end, place)):
            self.is_settled = True
            return None
        self.passed.append(end)
        self.settle_at = now + LONGEST_TASK_S
        return order_at(self._order, place + 1)

    def _make_way(self, end: dict[str, object], place: int) -> bool:
        order, folder = self._order, self._folder
        if end.get("output_is_in_parts"):
            return False
        try:
            if not all(map(is_pristine, order["folders"])) or has_residue(order["cgroup"]):
                return False
        except OSError:
            return False
        return not end["output_bytes"] or _set_output_aside(folder, place)


def order_at(order: "Order", place: int) -> "Order":
    """Place 0 is the order's own task."""
    own = order["followers"][place - 1] if place else {}
    return {**order, **own, "env": order["env"] | own.get("env", {}), "followers": []}


def is_pristine(folder: str) -> bool:
    return os.lstat(folder).st_mode == _PRIVATE_FOLDER and not os.listdir(folder)


def _set_output_aside(folder: str, place: int) -> bool:
    """Linked before it is unlinked, so that after a failure it is all still the rank's."""
    names = [
        name for name in (files.STDOUT, files.STDERR) if os.access(f"{folder}/{name}", os.F_OK)
    ]
    try:
        for name in names:
            os.link(f"{folder}/{name}", f"{folder}/{files.of_passed(name, place)}")
    except OSError:
        return False
    for name in names:
        os.unlink(f"{folder}/{name}")
    return True
