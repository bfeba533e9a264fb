"""Python functions on the cluster. Only their submitter and their task ever unpickle anything."""
