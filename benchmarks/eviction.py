"""How long a full store takes to choose what goes, for ten times as many blobs."""

import time

from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner
from volery_services.store import eviction
from volery_services.store.catalogue import StoredBlob

USERS = 20


def main() -> None:
    for count in (10_000, 100_000, 1_000_000):
        owners = (BlobOwner(f"user-{n % USERS}", BlobKind.RESULTS, str(n)) for n in range(count))
        reviewed = [(StoredBlob(owner, (), 0, n, 0), 1.0) for n, owner in enumerate(owners)]
        size = reviewed[0][0].own_size
        used = {f"user-{n}": size * count // USERS for n in range(USERS)}
        began_at = time.process_time()
        chosen = eviction.for_store(
            BlobOwner("new", BlobKind.RESULTS, ""), size, used, size * count, reviewed, now=1e9
        )
        took_s = time.process_time() - began_at
        print(f"{count:>9,} blobs: {took_s * 1000:5.0f} ms, for room for {len(chosen):,} writes")


if __name__ == "__main__":
    main()
