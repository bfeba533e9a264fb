"""What a node brings to a rank before it starts, and carries away from it."""
