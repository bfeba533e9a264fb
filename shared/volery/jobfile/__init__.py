"""Job files: a graph of jobs in YAML or JSON. docs/job-file.schema.json describes them."""
