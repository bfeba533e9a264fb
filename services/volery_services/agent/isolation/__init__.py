"""Isolates jobs with Unix accounts, Landlock, private mounts and cgroups. Start at `tenancy`."""
