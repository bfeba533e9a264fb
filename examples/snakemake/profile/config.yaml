# Runs each Snakemake job as a Volery job, on nodes that share the workflow's folder:
#
#   pip install snakemake snakemake-executor-plugin-cluster-generic
#   snakemake --profile profile
#
# For --immediate-submit, add `--after '{dependencies}'` to the submit command, and drop the sidecar.
executor: cluster-generic
cluster-generic-submit-cmd: >-
  volery submit --inherit-env --name "$SNAKEMAKE_CLUSTER_SIDECAR_VARS:{name}"
  --cpus {threads} --memory {resources.mem_mb} --gpus {resources.gpu}
  $([ {resources.runtime} -eq 0 ] || echo --time {resources.runtime})
cluster-generic-status-cmd: status.sh
cluster-generic-cancel-cmd: cancel.sh
cluster-generic-sidecar-cmd: sidecar.sh
default-resources:  # Zero means none reserved, and no time limit.
  mem_mb: 0
  gpu: 0
  runtime: 0
jobs: 100
max-status-checks-per-second: 2
