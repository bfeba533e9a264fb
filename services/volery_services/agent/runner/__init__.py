"""Does the I/O for each rank on behalf of `core.lifecycle`. Start at `rank_runner`."""
