"""How a process is told to stop, and how it learns of its parent's and descendants' deaths."""

import ctypes
import signal
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36


def stop_signals() -> list[signal.Signals]:
    """Ctrl-C, SIGTERM, and a closed terminal unless we run under `nohup`."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def become_subreaper() -> None:
    """Have orphaned descendants become our children rather than init's."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def become_opaque() -> None:
    """Leave our memory and variables in /proc to root alone, so that no link can lead us there."""
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def die_with_parent(signal_number: int) -> Callable[[], None]:
    """A `preexec_fn` after which the child gets this signal when its parent is gone."""
    prctl = ctypes.CDLL(None).prctl

    def arm() -> None:
        prctl(_PR_SET_PDEATHSIG, signal_number, 0, 0, 0)

    return arm
