"""The services of a Volery cluster, and the command line that runs them."""
