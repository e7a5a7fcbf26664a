"""What holds for every package's tests."""

import os

# Many images set this. It hides a missing flush, and splits a print() into writes that other ranks cut into.
os.environ.pop("PYTHONUNBUFFERED", None)
