"""What a server's follower remembers of the directory, beside the log and apart from it.

It only ever takes in newer facts. So a log that was emptied locks nobody out, and one that was
restored from a backup lets nobody back in.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError

from volery.errors import VoleryError
from volery.transport.home import write_private
from volery.wire import Message, encode


class Entry(Message):
    changed_at: float
    password_hash: str | None = Field(repr=False)
    """None once it is revoked."""


class Register(Message):
    format: Literal[1] = 1
    logins: dict[str, Entry] = Field(default_factory=dict)

    @property
    def hashes(self) -> dict[str, str]:
        return {name: e.password_hash for name, e in self.logins.items() if e.password_hash}

    def learning(self, news: Iterable[tuple[str, Entry]]) -> Self:
        logins = dict(self.logins)
        for name, entry in news:
            if name not in logins or entry.changed_at > logins[name].changed_at:
                logins[name] = entry
        return self.model_copy(update={"logins": logins})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError:
            message = f"{path} is damaged; remove it, and its users are learnt from the log again"
            raise VoleryError("damaged", message) from None

    def write(self, path: Path) -> None:
        write_private(path, encode(self))
