"""Measured search: trials that really train."""
