import time


def eventually(probe, timeout_s=60, every_s=0.05):
    """Return the first truthy result of `probe`. The timeout only bounds a failing test."""
    give_up_at = time.monotonic() + timeout_s
    while not (result := probe()):
        if time.monotonic() > give_up_at:
            raise AssertionError(f"still {result!r} after {timeout_s} s")
        time.sleep(every_s)
    return result
