#!/bin/sh
# Snakemake forgets its jobs while it polls them, so a Ctrl-C at that moment cancels none.
# This names the run, and cancels what is left of it when Snakemake, on its way out, sends TERM.
run=smk-$(od -An -N4 -tx4 /dev/urandom | tr -d ' ')

cancel_the_rest() {
    volery jobs --state queued --state scheduled --state running |
        awk -v run="$run:" 'index($2, run) == 1 { print $1 }' | xargs -r volery cancel
    exit
}
trap '' INT
trap cancel_the_rest TERM
echo "$run"
# If Snakemake is killed outright, its jobs are left for its next run to take up.
while kill -0 "$PPID" 2>/dev/null; do sleep 0.5; done
