"""The bus: configures and runs nats-server."""
