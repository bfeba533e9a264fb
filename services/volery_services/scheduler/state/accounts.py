"""What each user has had of the cluster, by day. It is folded from the log and outlasts the jobs.

These classes are also the snapshot's format.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from volery.messages.overview import DAY_S
from volery.messages.status import JobState
from volery_services.scheduler.state.jobs import Job, Rank

DAYS_KEPT = 400

_GIB = 1 << 30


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
class Account:
    """`days` is made up to `at`. Since then the user has held the same, in whole numbers."""

    at: float
    millicpus: int = 0
    gpus: int = 0
    memory_bytes: int = 0
    days: dict[int, Spent] = field(default_factory=dict)

    def charge(self, spent: Spent, start: float, stop: float) -> None:
        """Add what is held now, for the part of this span that `days` does not yet cover."""
        if (seconds := stop - max(start, self.at)) > 0:
            spent.cpu_s += seconds * self.millicpus / 1000
            spent.gpu_s += seconds * self.gpus
            spent.memory_gib_s += seconds * self.memory_bytes / _GIB

    def day(self, number: int) -> Spent:
        return self.days.get(number) or self.days.setdefault(number, Spent())


@dataclass(slots=True)
class Accounts:
    users: dict[str, Account] = field(default_factory=dict)
    today: int = 0

    def on_submitted(self, job: Job, at: float) -> None:
        self._made_up(job.user, at).day(self.today).jobs += 1

    def on_placed(self, job: Job, ranks: Iterable[Rank], at: float) -> None:
        account = self._made_up(job.user, at)
        for rank in ranks:
            _hold(account, job, rank, +1)

    def on_vacated(self, job: Job, rank: Rank, at: float) -> None:
        _hold(self._made_up(job.user, at), job, rank, -1)

    def on_cpu_used(self, job: Job, cpu_s: float, at: float) -> None:
        self._made_up(job.user, at).day(self.today).cpu_used_s += cpu_s

    def on_task_ended(self, job: Job, state: JobState, at: float) -> None:
        spent = self._made_up(job.user, at).day(self.today)
        spent.tasks_completed += state is JobState.COMPLETED
        spent.tasks_failed += state is JobState.FAILED

    def on_restored(self, known_until: float, at: float) -> None:
        """Nobody pays for the time that the log has lost."""
        for user in list(self.users):
            self._made_up(user, known_until).at = at

    def _made_up(self, user: str, at: float) -> Account:
        if (account := self.users.get(user)) and account.at == at:  # As a batch's facts all are.
            return account
        if (today := int(at // DAY_S)) > self.today:
            self.today = today
            self._forget_before(today - DAYS_KEPT + 1)
        account = self.users.get(user) or self.users.setdefault(user, Account(at))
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


def _hold(account: Account, job: Job, rank: Rank, times: int) -> None:
    """A rank may end that was placed before there were accounts, so nothing falls below 0."""
    spec = job.spec
    millicpus = round(rank.cost * 1000) if spec.exclusive else spec.millicpus
    account.millicpus = max(account.millicpus + times * millicpus, 0)
    account.gpus = max(account.gpus + times * spec.gpus, 0)
    account.memory_bytes = max(account.memory_bytes + times * spec.memory, 0)
