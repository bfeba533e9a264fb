"""Who may call a verb. `Verb.call` is the only way in, so no handler can forget to ask."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from volery import api
from volery.errors import VoleryError
from volery.wire import Message, Request
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.directory import Caller

Later = Callable[[], Message]
"""A reply that is worked out after placement has run, so that it shows the request's effect."""


class Who(Enum):
    ANYONE = "anyone"
    """Any user who is not revoked. Of another's job, the reply holds only what `privacy` leaves."""
    OWNER = "owner"
    """The user whose job the request names, or an admin."""
    ADMIN = "admin"


class Verb(NamedTuple):
    who: Who
    request: type[Request]
    handle: Callable[[Scheduler, Caller, Any], Later]

    def call(self, scheduler: Scheduler, user: str, request: Request) -> Later:
        caller = scheduler.state.head.directory.caller(user)
        if self.who is Who.ADMIN and not caller.is_admin:
            raise VoleryError("denied", f"only an admin may do that, and {user} is not one")
        if self.who is Who.OWNER:
            assert isinstance(request, api.AboutJob)
            scheduler.state.job_for(caller, request.id)
        return self.handle(scheduler, caller, request)
