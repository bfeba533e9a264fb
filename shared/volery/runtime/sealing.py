"""Encrypts secrets with AES-GCM. Import it late in an agent, which seldom needs the library."""

import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 12


def seal(key: str, plain: bytes, context: str, random: bytes) -> bytes:
    """Encrypt with a nonce from `random`. The result opens only with the same `context`."""
    nonce = random[:_NONCE_BYTES]
    return nonce + _cipher(key).encrypt(nonce, plain, context.encode())


def unseal(key: str, sealed: bytes, context: str) -> bytes | None:
    """Undo `seal`, or return None if the key or the context differs."""
    try:
        return _cipher(key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context.encode())
    except InvalidTag:
        return None


def _cipher(key: str) -> AESGCM:
    return AESGCM(hashlib.sha256(key.encode()).digest())
