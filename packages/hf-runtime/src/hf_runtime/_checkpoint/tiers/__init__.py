"""Where a job's steps are kept, and how a restore chooses among them."""
