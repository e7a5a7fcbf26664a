"""A rank's side of the snapshots."""
