"""The words in a rank's `RankProgress.activity` that agents and the scheduler both know."""

SAVING_CHECKPOINT = "saving checkpoint"
"""An activity begins with this while the rank has a commit that is not logged yet. It tells the
scheduler that the rank does make checkpoints, and is only slow to deliver them."""
