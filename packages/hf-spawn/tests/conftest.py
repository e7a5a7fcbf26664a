from spawn_jobs import jobs  # noqa: F401
