"""Passwords are random, never chosen, so the cheapest hash is as safe as any."""

import secrets

_COST = 4
"""A server checks every connected client's hash again at each reload."""


def new_password() -> str:
    return secrets.token_hex(24)


def hashed(password: str) -> str:
    import bcrypt

    return bcrypt.hashpw(password.encode(), bcrypt.gensalt(_COST, prefix=b"2a")).decode()
