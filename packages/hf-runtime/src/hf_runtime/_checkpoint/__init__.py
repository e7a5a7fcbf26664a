"""Checkpoints. Only `checkpointer`, `progress` and `store` may be imported without torch."""

from .checkpointer import Checkpointer, wait_for_saves

__all__ = ["Checkpointer", "wait_for_saves"]
