"""Keeps ranks and their keepers from crowding out the agent.

A node may run thousands of processes, and the kernel would give each as much time as the agent.
"""

import math
import os

from volery_services.agent.keeper import tree

_SMALL_SHARE = 0.1
_SMALL_SHARE_SLOWDOWN = 8
_WEIGHT_PER_NICE_STEP = 1.25
_NICER_THAN_THE_AGENT, _NICEST = 10, 19


def polling_interval(usual_s: float, cpus: float) -> float:
    """Return how often the keeper of a rank with this many CPUs can afford to check something."""
    return usual_s * _SMALL_SHARE_SLOWDOWN if 0 < cpus < _SMALL_SHARE else usual_s


def lower_priority(leader: int, cpus: float) -> bool:
    """Put a rank that has no cgroup behind the agent. Return False to be called again."""
    steps = round(-math.log(min(cpus or 1, 1), _WEIGHT_PER_NICE_STEP))
    nice = min(os.getpriority(os.PRIO_PROCESS, 0) + _NICER_THAN_THE_AGENT + steps, _NICEST)
    for pid in tree.descendants():
        try:  # noqa: SIM105
            os.setpriority(os.PRIO_PROCESS, pid, nice)
        except OSError:  # It has exited, or is nicer already.
            pass
    if not steps:
        return True
    try:  # Where each session is scheduled as a group, only the group's value counts.
        with open(f"/proc/{leader}/autogroup", "wb", buffering=0) as file:
            file.write(b"%d" % min(steps, _NICEST))
    except OSError as error:  # Without root, the whole machine may set ten of them a second.
        return not isinstance(error, BlockingIOError)
    return True
