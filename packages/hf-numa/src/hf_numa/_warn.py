"""Warnings about the machine. Every query would repeat them, so each is logged once."""

import functools


@functools.cache
def warn_once(message: str) -> None:
    import logging  # a tenth of this package's import time, and seldom needed

    logging.getLogger("hf_numa").warning("%s", message)
