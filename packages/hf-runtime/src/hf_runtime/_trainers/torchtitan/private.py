"""The releases that are tested, and what we use of them that is not public."""

PACKAGES, TRAINER = ["torchtitan"], None
OLDEST, NEWEST = "0.2.2", "0.2.2"
NAMES = {
    "{}.components.checkpoint:CheckpointManager": """
        _async_wait _should_save enable exclude_from_loading folder interval load_only states""",
}
