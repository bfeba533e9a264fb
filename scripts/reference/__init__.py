"""The parts of `docs/` that are made from the code. `make reference` writes them."""
