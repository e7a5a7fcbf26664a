"""What `python -m hf_runtime.auto` does."""
