"""Looks up a job's Unix account, and whether that account can enter the submit folder.

Both can hang on LDAP or NFS, so they run in threads. Answers are cached briefly for array jobs.
"""

import asyncio

from volery.errors import VoleryError
from volery.messages.protocol import JobDescriptor
from volery.runtime import clock
from volery_services.agent.files.checkpoints import on_shared_fs
from volery_services.agent.isolation import accounts
from volery_services.agent.isolation.tenancy import IsolationSettings
from volery_services.agent.isolation.tenant import Tenant
from volery_services.agent.launch import launch_specs

_KEPT_S = 2.0
_UNLISTED = 1  # Every user outside the directory has this number, so they would share a uid.


Lookup = tuple[accounts.UnixAccount | None, bool]
"""The account to run as, if not the agent's, and whether it can enter the submit folder."""


class AccountLookups:
    def __init__(self, isolation: IsolationSettings) -> None:
        self._isolation = isolation
        self._recent: dict[str, tuple[JobDescriptor, Lookup]] = {}
        self._kept_until = 0.0

    async def of(self, job: JobDescriptor) -> Lookup:
        """Return the answers for the job. Raise `VoleryError` if it cannot be given an account."""
        if (now := clock.now()) > self._kept_until:
            self._recent, self._kept_until = {}, now + _KEPT_S
        # The scheduler sends a new job descriptor when the user's account changes.
        if not (known := self._recent.get(job.token)) or known[0] is not job:
            known = job, await self._look_up(job)
            self._recent[job.token] = known
        return known[1]

    async def _look_up(self, job: JobDescriptor) -> Lookup:
        account = None
        if self._isolation.switches_account(job):
            account = await asyncio.to_thread(self._account, job)
            if account.ids[0] == self._isolation.data_account and not self._isolation.has_sandbox:
                cause = f"its account {job.account} could read the agent's credential"
                raise VoleryError("denied", f"{cause}; give its user another")
            account = account.with_groups(self._isolation.groups)
        if not launch_specs.may_start_in_submit_dir(job.spec):
            return account, False
        with Tenant(account).file_access():
            return account, await on_shared_fs(launch_specs.can_start_in_submit_dir, job.spec)

    def _account(self, job: JobDescriptor) -> accounts.UnixAccount:
        if job.account:
            return accounts.named(job.user, job.account, self._isolation.min_uid)
        if job.user_number == _UNLISTED:
            remedy = f"an admin must run `volery user add {job.user} --inherit`"
            raise VoleryError("denied", f"its user is not in the directory; {remedy}")
        return accounts.guest(job.user, self._isolation.guest_uid + job.user_number)
