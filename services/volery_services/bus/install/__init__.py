"""Gets a current nats-server without root: `debian` or `release` fetches, `target` installs."""
