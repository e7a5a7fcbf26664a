"""A rank records its imports, and a standby repeats them while the job runs, so that a restart need not."""
