"""The deadlines of one running rank: its lease, its time limit and its stop. Pure."""

NEVER = float("inf")

PAUSE = "pause"
CONTINUE = "continue"
WARN = "warn"
TERMINATE = "terminate"
KILL = "kill"


class Watch:
    """Each method returns what must be done to the rank's processes, in order."""

    def __init__(
        self,
        now: float,
        lease_until: float,
        kill_wait_s: float,
        time_limit_s: float = NEVER,
        warn_after_s: float = NEVER,
    ) -> None:
        self.paused_at: float | None = None
        self.was_paused = False
        self.cause: str | None = None
        """Why the rank is being stopped, if it is."""
        self._lease_until = lease_until
        self._kill_wait_s = kill_wait_s
        self._limit_at = now + time_limit_s
        self._warn_at = now + warn_after_s
        self._kill_at = NEVER

    @property
    def next_deadline(self) -> float:
        if self.paused_at is not None:
            return self._kill_at
        return min(self._lease_until, self._limit_at, self._warn_at, self._kill_at)

    def renew(self, until: float, now: float) -> None:
        """Extend a live lease. A lapsed one may have been given up on, so it stays lapsed."""
        if now < self._lease_until:
            self._lease_until = max(self._lease_until, until)

    def revoke(self, now: float) -> None:
        self._lease_until = min(self._lease_until, now)

    def resume(self, until: float, now: float) -> list[str]:
        """Take a lease from a new epoch, in which the attempt is known to be current."""
        if until <= now:
            return []
        self._lease_until = max(self._lease_until, until)
        if self.paused_at is None:
            return []
        # The pause was the cluster's fault, so it does not count against the time limit.
        self._limit_at += now - self.paused_at
        self._warn_at += now - self.paused_at
        self.paused_at = None
        return [CONTINUE]

    def stop(self, cause: str, now: float) -> list[str]:
        if self.cause:
            return []
        if self.paused_at is not None or now >= self._lease_until:
            return self.kill(cause)  # To handle TERM it would have to run, and it may not.
        self.cause = cause
        self._kill_at, self._limit_at, self._warn_at = now + self._kill_wait_s, NEVER, NEVER
        return [TERMINATE]

    def kill(self, cause: str) -> list[str]:
        self.cause = self.cause or cause
        self._lease_until = self._kill_at = self._limit_at = self._warn_at = NEVER
        return [KILL]

    def tick(self, now: float) -> list[str]:
        if self.cause and now >= self._kill_at:
            return self.kill(self.cause)
        if self.paused_at is not None:
            return []
        if now >= self._lease_until:
            self.paused_at, self.was_paused = now, True
            return [PAUSE]
        if now >= self._limit_at:
            return self.stop("time_limit", now)
        if now >= self._warn_at:
            self._warn_at = NEVER
            return [WARN]
        return []
