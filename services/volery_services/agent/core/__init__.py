"""The agent's decisions, free of I/O. Start at `agent` (what runs here), then read `lifecycle`
(what happens to one rank). The service and the simulation both drive them."""
