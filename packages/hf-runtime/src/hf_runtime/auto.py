"""`python -m hf_runtime.auto SCRIPT ARGS` runs an unchanged training script, and attaches to its trainer."""

from hf_runtime._auto.command import main

if __name__ == "__main__":
    main()
