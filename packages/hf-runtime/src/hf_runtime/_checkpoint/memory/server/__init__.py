"""The keeper's process."""
