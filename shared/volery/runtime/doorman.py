"""For a service that answers users but does not keep the directory."""

from volery.bus import Bus
from volery.errors import VoleryError
from volery.runtime import clock
from volery.runtime.fairness import Throttle
from volery.runtime.roll import Roll


class Doorman:
    """Give `use` to `directory.follow`. Until a scheduler answers, nobody is held back."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._roll = Roll(version="", logins=[])
        self._revoked: set[str] = set()
        self._throttle = Throttle()

    def use(self, roll: Roll) -> None:
        users = (login for login in roll.logins if login.kind == "user")
        self._revoked = {user.name for user in users if user.password_hash is None}
        self._roll = roll.model_copy(update={"logins": []})

    def admit(self, user: str) -> None:
        """Count one request, or raise."""
        if user in self._revoked and user != self._bus.credential.admin:
            raise VoleryError("denied", f"user {user} has been revoked")
        self._throttle.check(user, self._roll.rates.get(user, self._roll.default_rate), clock.now())

    def is_admin(self, user: str) -> bool:
        return user == self._bus.credential.admin or user in self._roll.admins
