"""What must be looked up before a tenant starts. That can hang on LDAP or NFS, so it takes threads.

The answer is kept for a moment, which spares the other tasks of an array that cost.
"""

import asyncio
from typing import NamedTuple

from volery.errors import VoleryError
from volery.messages.protocol import JobDescriptor
from volery.runtime import clock
from volery_services.agent.files.checkpoints import on_share
from volery_services.agent.isolation import accounts
from volery_services.agent.isolation.tenancy import Terms
from volery_services.agent.isolation.tenant import Tenant
from volery_services.agent.launch import launch_specs

_KEPT_S = 2.0
_UNLISTED = 1  # All such users have this number, so as guests they would share an account.


class Admission(NamedTuple):
    account: accounts.Account | None
    has_submit_dir: bool


class Admissions:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._recent: dict[str, tuple[JobDescriptor, Admission]] = {}
        self._kept_until = 0.0

    async def of(self, brief: JobDescriptor) -> Admission:
        """Raises `VoleryError` if the job can have no account."""
        if (now := clock.now()) > self._kept_until:
            self._recent, self._kept_until = {}, now + _KEPT_S
        # A brief is sent anew when its user's account changes.
        if not (known := self._recent.get(brief.token)) or known[0] is not brief:
            known = brief, await self._look_up(brief)
            self._recent[brief.token] = known
        return known[1]

    async def _look_up(self, brief: JobDescriptor) -> Admission:
        account = None
        if self._terms.switch_account_for(brief):
            account = await asyncio.to_thread(self._account, brief)
            if account.ids[0] == self._terms.data_account and not self._terms.has_walls:
                cause = f"its account {brief.account} could read the agent's credential"
                raise VoleryError("denied", f"{cause}; give its user another")
            account = account.with_groups(self._terms.groups)
        if not launch_specs.may_start_in_submit_dir(brief.spec):
            return Admission(account, has_submit_dir=False)
        with Tenant(account).at_work():
            return Admission(
                account, await on_share(launch_specs.can_start_in_submit_dir, brief.spec)
            )

    def _account(self, brief: JobDescriptor) -> accounts.Account:
        if brief.account:
            return accounts.named(brief.user, brief.account, self._terms.min_uid)
        if brief.user_number == _UNLISTED:
            remedy = f"an admin must run `volery user add {brief.user} --inherit`"
            raise VoleryError("denied", f"its user is not in the directory; {remedy}")
        return accounts.guest(brief.user, self._terms.guest_uid + brief.user_number)
