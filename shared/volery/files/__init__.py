"""Files on their way between users, the store and nodes.

Whatever travels is a blob: a stream of bytes, cut into chunks that are named by their hashes.
"""
