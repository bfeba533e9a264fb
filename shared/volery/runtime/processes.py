"""Settings of this process: its stop signals, its orphaned descendants and its /proc entry."""

import ctypes
import signal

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
