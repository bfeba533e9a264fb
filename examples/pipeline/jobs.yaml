# yaml-language-server: $schema=../../docs/job-file.schema.json
#
#   volery submit --file examples/pipeline/jobs.yaml
#
# The nodes need not see this folder: the code is sent, and the results travel through the store.
defaults:
  send: .
  time: 5m

jobs:
  - name: count
    each_line: ranges.txt
    command: [python3, count.py, "{}"]
    max_running: 4

  - name: total
    after: count
    command: [python3, total.py]

  - name: alarm
    after_failure: count
    script: echo "counting failed, so there is no total" >&2
