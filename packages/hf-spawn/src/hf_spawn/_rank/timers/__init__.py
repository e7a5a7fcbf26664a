"""Where a step's time is taken: on the host, or on the device that the script uses."""
