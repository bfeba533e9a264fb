"""Decides how long the processes that outlast a rank's first one may take to finish. Pure.

One of them may still be writing a result, as `xz` is after `producer > >(xz > out.xz)`. Another may
be a daemon that would never end. Only their use of the CPU tells the two apart.
"""

LONGEST_S = 600.0

_BUSY_SHARE = 0.1


class Leftovers:
    def __init__(self, now: float, wait_s: float, cpus: float, cpu_s: float) -> None:
        """They get `wait_s`, and as much again for as long as they keep busy."""
        self.look_at = now + wait_s
        self._wait_s = wait_s
        self._busy_s = _BUSY_SHARE * min(cpus or 1, 1) * wait_s
        self._cpu_s = cpu_s
        self._waited_s = 0.0

    def postpone(self, now: float) -> None:
        """Start the present wait again, since they could not run."""
        self.look_at = now + self._wait_s

    def are_out_of_time(self, now: float, cpu_s: float) -> bool:
        """Call it at `look_at`, with the CPU time that the rank has used in all."""
        were_busy = cpu_s - self._cpu_s >= self._busy_s
        self._cpu_s, self._waited_s = cpu_s, self._waited_s + self._wait_s
        self.postpone(now)
        return not were_busy or self._waited_s >= LONGEST_S
