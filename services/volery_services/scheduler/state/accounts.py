"""What each user has used of the cluster: daily totals for reports, and averages for fair share.

Both outlast the jobs. The fields of these classes are stored in snapshots.
"""

from dataclasses import dataclass, field

from volery.messages.overview import DAY_S
from volery.messages.status import JobState
from volery_services.scheduler.state.jobs import Job, Rank

DAYS_KEPT = 400

_GIB = 1 << 30
_SHORTEST_RUN_S = 1.0


@dataclass(slots=True)
class Spent:
    cpu_s: float = 0
    gpu_s: float = 0
    memory_gib_s: float = 0
    cpu_used_s: float = 0
    jobs: int = 0
    tasks_completed: int = 0
    tasks_failed: int = 0


@dataclass(slots=True)
class UsageAccount:
    """One user's totals by day, complete up to `at`, and the resources held since then."""

    at: float
    millicpus: int = 0
    gpus: int = 0
    memory_bytes: int = 0
    days: dict[int, Spent] = field(default_factory=dict)

    def charge(self, spent: Spent, start: float, stop: float) -> None:
        """Add to `spent` the resources held from `start`, or `at` if later, until `stop`."""
        if (seconds := stop - max(start, self.at)) > 0:
            spent.cpu_s += seconds * self.millicpus / 1000
            spent.gpu_s += seconds * self.gpus
            spent.memory_gib_s += seconds * self.memory_bytes / _GIB

    def day(self, number: int) -> Spent:
        return self.days.get(number) or self.days.setdefault(number, Spent())


@dataclass(slots=True)
class Accounts:
    users: dict[str, UsageAccount] = field(default_factory=dict)
    today: int = 0

    def on_submitted(self, job: Job, at: float) -> None:
        self._updated(job.user, at).day(self.today).jobs += 1

    def on_rank(self, job: Job, rank: Rank, sign: int, at: float) -> None:
        """Add (+1) or subtract (-1) a rank. Stop at 0, as an old rank may never have been added."""
        account, spec = self._updated(job.user, at), job.spec
        millicpus = round(rank.cost * 1000) if spec.exclusive else spec.millicpus
        account.millicpus = max(account.millicpus + sign * millicpus, 0)
        account.gpus = max(account.gpus + sign * spec.gpus, 0)
        account.memory_bytes = max(account.memory_bytes + sign * spec.memory, 0)

    def on_cpu_used(self, job: Job, cpu_s: float, at: float) -> None:
        self._updated(job.user, at).day(self.today).cpu_used_s += cpu_s

    def on_task_ended(self, job: Job, state: JobState, at: float) -> None:
        spent = self._updated(job.user, at).day(self.today)
        spent.tasks_completed += state is JobState.COMPLETED
        spent.tasks_failed += state is JobState.FAILED

    def on_restored(self, known_until: float, at: float) -> None:
        """Charge nobody for the time between the backup and its restore."""
        for user in list(self.users):
            self._updated(user, known_until).at = at

    def _updated(self, user: str, at: float) -> UsageAccount:
        """Return the user's account, after bringing its daily totals up to time `at`."""
        if (account := self.users.get(user)) and account.at == at:  # A batch has one time.
            return account
        if (today := int(at // DAY_S)) > self.today:
            self.today = today
            self._forget_before(today - DAYS_KEPT + 1)
        account = self.users.get(user) or self.users.setdefault(user, UsageAccount(at))
        if account.millicpus:
            for day in range(max(int(account.at // DAY_S), today - DAYS_KEPT + 1), today + 1):
                account.charge(account.day(day), day * DAY_S, min(at, (day + 1) * DAY_S))
        account.at = at
        return account

    def _forget_before(self, first: int) -> None:
        for user, account in list(self.users.items()):
            while account.days and (oldest := next(iter(account.days))) < first:
                del account.days[oldest]
            if not (account.days or account.millicpus):
                del self.users[user]


@dataclass(slots=True)
class RecentUsage:
    """One user's recent use in CPUs. Other resources count as the CPUs that they leave idle."""

    held: float = 0
    average: float = 0
    """The moving average of `held` until `at`. The past loses half its weight each half-life."""
    at: float = 0
    usual_s: float | None = None
    """The moving average run time of the user's tasks that have no time limit."""
    usual_part: float | None = None
    """The moving average fraction of their time limit that the user's other tasks use."""

    def average_at(self, now: float, half_life_s: float) -> float:
        kept: float = 0.5 ** ((now - self.at) / half_life_s)
        return kept * self.average + (1 - kept) * self.held

    def change(self, by: float, now: float, half_life_s: float) -> None:
        self.average, self.at = self.average_at(now, half_life_s), now
        self.held = round(self.held + by, 6)

    def note_run(self, ran_s: float, limit_s: float | None) -> None:
        ran_s = max(ran_s, _SHORTEST_RUN_S)
        if limit_s is None:
            self.usual_s = (ran_s + (self.usual_s or ran_s)) / 2
        else:
            part = min(ran_s / limit_s, 1)
            self.usual_part = (part + (self.usual_part or part)) / 2

    def expected_s(self, limit_s: float | None) -> float | None:
        """Estimate the run time of a task with this time limit, or return None if unknown."""
        return self.usual_s if limit_s is None else limit_s * (self.usual_part or 1)
