"""The verb with which the follower of 0.1.0 checked a server after a reload. Nothing serves it."""

HAIL = "hail"
