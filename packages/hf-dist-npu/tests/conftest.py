from dist_support import on_gloo  # noqa: F401
