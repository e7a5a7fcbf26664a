"""pytest-cov in a rank: it measures with the user's settings, and the main process combines and reports."""

import warnings
from collections.abc import Callable
from typing import Any

import pytest


def take_over(config: pytest.Config) -> Callable[[], None]:
    """Returns what saves this rank's data file."""
    plugin: Any = config.pluginmanager.get_plugin("_cov")
    if not (controller := getattr(plugin, "cov_controller", None)):
        return lambda: None
    plugin.options.cov_report, plugin.options.cov_fail_under = {}, None
    controller.finish = controller.cov.stop
    controller.started = True  # with -n, it takes itself for xdist's controller, and would record no contexts

    def save() -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that this rank has not imported a measured module is no news
            controller.cov.save()

    return save
