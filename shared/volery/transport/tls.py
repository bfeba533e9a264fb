"""Makes a client's TLS context, and explains certificate errors."""

import functools
import ssl

from volery.errors import VoleryError

_NOT_YET_VALID, _EXPIRED = 9, 10
_UNKNOWN_ISSUER = (2, 7, 18, 19, 20, 21)
_WRONG_NAME = (62, 64)


@functools.lru_cache(maxsize=4)
def trusting(ca: str | None) -> ssl.SSLContext:
    """Return a context that trusts only the CA in `ca`, or the system's CAs if that is None."""
    try:
        return ssl.create_default_context(cadata=ca or None)
    except (ssl.SSLError, TypeError):
        raise VoleryError("invalid", "ca: not a certificate in PEM format") from None


def explain(
    error: ssl.SSLError,
    host: str,
    *,
    if_misnamed: str = "use a name that it has, or add this one with `volery init --alias`",
    if_unknown: str = "is the credential another cluster's, or older than its TLS?",
) -> str:
    """Return the cause of a failed handshake with `host`, and what to do about it."""
    if not isinstance(error, ssl.SSLCertVerificationError):
        return f"the TLS handshake failed ({error.reason})"
    if error.verify_code in _WRONG_NAME:
        return f"the certificate is not for {host}; {if_misnamed}"
    if error.verify_code in _UNKNOWN_ISSUER:
        return f"the certificate comes from an unknown authority; {if_unknown}"
    if error.verify_code == _EXPIRED:
        return "the certificate has expired; renew it, or correct this machine's clock"
    if error.verify_code == _NOT_YET_VALID:
        return "the certificate is not valid yet; is this machine's clock behind?"
    return f"the certificate is refused: {error.verify_message}"
