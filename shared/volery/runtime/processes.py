"""Settings of this process: stop signals, orphaned descendants, /proc and garbage collection."""

import ctypes
import gc
import signal

_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36


def stop_signals() -> list[signal.Signals]:
    """Return the signals that ask us to stop: INT, TERM, and HUP unless we run under `nohup`."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def become_subreaper() -> None:
    """Have orphaned descendants become our children rather than init's."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def become_opaque() -> None:
    """Make our memory and environment in /proc readable only by root, not even by ourselves.

    A job could otherwise plant a symbolic link to them, and have us read it on its behalf.
    """
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def collect_rarely() -> None:
    """Run the cycle collector rarely. Messages have no cycles, and a big state is slow to scan."""
    gc.set_threshold(50_000, 20, 20)
