"""Gets a current nats-server from Debian's archive or from its makers, without root."""
