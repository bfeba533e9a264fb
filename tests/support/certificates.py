"""Creates certificates like those that an organisation would supply."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.oid import ExtendedKeyUsageOID

from volery_services.bus.authority import issue, new_authority


def supply(folder, names=("127.0.0.1",), *, authority=None, age_days=0, for_servers_only=False):
    """Write the files `cert`, `key` and `ca` into `folder`, and return the flags that name them."""
    then = datetime.now(UTC) - timedelta(days=age_days)
    authority = authority or new_authority(then)
    pair = issue(authority, names, then)
    certificate = _servers_only(pair, authority) if for_servers_only else pair.certificate
    files = {
        "cert": certificate.public_bytes(serialization.Encoding.PEM),
        "key": pair.pem.removeprefix(pair.certificate_pem),
        "ca": authority.certificate_pem,
    }
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [f"--{name}={folder / name}" for name in files]


def _servers_only(pair, authority):
    old = pair.certificate
    kept = [each for each in old.extensions if not isinstance(each.value, x509.ExtendedKeyUsage)]
    life = (
        old.not_valid_before_utc.replace(tzinfo=None),
        old.not_valid_after_utc.replace(tzinfo=None),
    )
    draft = x509.CertificateBuilder(old.issuer, old.subject, old.public_key(), 1, *life, kept)
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return draft.add_extension(usage, critical=False).sign(authority.key, hashes.SHA256())
