"""torchtitan's configs, flags and logs."""
