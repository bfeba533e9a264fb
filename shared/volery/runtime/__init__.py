"""What every service needs around its core: streams, leadership, logs and a clock."""
