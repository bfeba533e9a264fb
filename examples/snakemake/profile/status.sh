#!/bin/sh
# Snakemake aborts on anything but one of three words. So while the cluster does not answer, a job
# counts as running. One that is no longer kept counts as failed, and Snakemake can run it again.
if answer=$(volery status "$1" 2>&1); then
    state=$(printf '%s\n' "$answer" | awk '$1 == "state" { print $2; exit }')
else
    printf '%s\n' "$answer" >&2
    case $answer in
        *"is no longer kept" | *"does not exist") state=failed ;;
        *) state=unknown ;;
    esac
fi
case $state in
    completed) echo success ;;
    failed | cancelled) echo failed ;;
    *) echo running ;;
esac
