"""The built-in trainer. It runs only in trial processes, so it alone imports torch at the top."""
