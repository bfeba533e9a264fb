"""`volery.group` beside MPI, and across two racks."""
