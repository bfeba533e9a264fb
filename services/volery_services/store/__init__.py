"""The store: keeps output and files for agents and users, who have no rights in JetStream."""
