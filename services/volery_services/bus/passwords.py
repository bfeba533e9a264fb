"""Generates and hashes passwords. They are random, so the cheapest bcrypt cost is safe enough."""

import secrets

_COST = 4
"""It is low because a server checks every connected client's hash again at each reload."""


def new_password() -> str:
    return secrets.token_hex(24)


def hashed(password: str) -> str:
    import bcrypt

    return bcrypt.hashpw(password.encode(), bcrypt.gensalt(_COST, prefix=b"2a")).decode()
