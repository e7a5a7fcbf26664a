"""Snapshots: copies of the state in each node's shared memory, which a keeper process holds for the ranks."""
