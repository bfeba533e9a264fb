"""Fetches a rank's inputs, and stores its results and checkpoints. Start at `rank_files`."""
