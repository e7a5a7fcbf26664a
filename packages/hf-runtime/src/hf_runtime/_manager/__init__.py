"""The embedded manager, `hf-runtime run`."""
