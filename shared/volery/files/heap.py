"""Keeps a process's memory small although many of its threads handle chunks."""

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Make the threads that start from now on use the heaps that exist already.

    glibc gives each thread its own, and each keeps the room of several chunks once they are freed.
    This changes the whole process, so a client calls it only once it uses an object store.
    """
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # musl has none, and needs none.
        mallopt(_M_ARENA_MAX, 1)
