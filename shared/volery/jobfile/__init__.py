"""Reads job files: graphs of jobs in YAML or JSON, as docs/job-file.schema.json describes them.

Start with `graphs`, which calls `reading` for each job's fields, which calls `syntax` to parse.
"""
