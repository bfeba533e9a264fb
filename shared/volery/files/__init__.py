"""Moves files between users, the store and nodes, as blobs of chunks named by their hashes.

Start with `blobs`. To send, `inputs` calls `selection`, `packing` and `transfer`. To receive,
`fetching` calls `transfer` and `unpacking`. `listing` and `lines` define the two blob formats.
`routing` moves each chunk, on the bus or with `direct` to an object store.
"""
