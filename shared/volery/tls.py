"""Whom a client trusts, and what it says when it does not."""

import functools
import ssl

from volery.errors import VoleryError

_NOT_YET_VALID, _EXPIRED = 9, 10
_UNKNOWN_ISSUER = (2, 7, 18, 19, 20, 21)
_WRONG_NAME = (62, 64)


@functools.lru_cache(maxsize=4)
def trusting(ca: str | None) -> ssl.SSLContext:
    """This authority alone, or else the system's."""
    try:
        return ssl.create_default_context(cadata=ca or None)
    except (ssl.SSLError, TypeError):
        raise VoleryError("invalid", "ca: not a certificate in PEM format") from None


def explain(error: ssl.SSLError, host: str) -> str:
    if not isinstance(error, ssl.SSLCertVerificationError):
        return f"the TLS handshake failed ({error.reason})"
    if error.verify_code in _WRONG_NAME:
        return (
            f"its certificate is not for {host}; "
            f"use a name that it has, or add this one with `volery init --alias {host}`"
        )
    if error.verify_code in _UNKNOWN_ISSUER:
        return "its certificate comes from an unknown authority; is the `ca` another cluster's?"
    if error.verify_code == _EXPIRED:
        return "its certificate has expired; renew it, or correct this machine's clock"
    if error.verify_code == _NOT_YET_VALID:
        return "its certificate is not valid yet; is this machine's clock behind?"
    return f"its certificate is refused: {error.verify_message}"
