"""A loop that the user wrote around an `Accelerator`."""
