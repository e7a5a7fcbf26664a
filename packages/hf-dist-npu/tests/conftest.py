from dist_support import on_gloo, suite  # noqa: F401
