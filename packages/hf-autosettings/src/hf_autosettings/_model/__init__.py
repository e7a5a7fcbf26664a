"""What is trained: its sizes, and where they are read from."""
