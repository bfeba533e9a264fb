"""The store: keeps output in JetStream for agents and users, who have no rights there."""
