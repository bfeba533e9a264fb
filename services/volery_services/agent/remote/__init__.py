"""A minimal ssh replacement with which `mpirun` starts processes on the other ranks' nodes.

Rank 0 runs `client`, and the others run `server`. Both use only the standard library. Running jobs
have a script that imports `client` by name, so it must stay here through an upgrade.
"""
