#!/bin/sh
# Snakemake wants one executable, and kills it after 2 s. The cancel goes on by itself, so that it
# gets through a failover too.
exec setsid --fork volery cancel "$@" </dev/null >/dev/null
