"""Remote starts for `mpirun`: a small ssh among the ranks of one attempt.

Every rank but the first runs `server`, and the first finds `client` in its launcher's settings.
Like the keeper, they use the standard library alone.
"""
