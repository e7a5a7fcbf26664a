"""Carries what ranks record for the JUnit file to the main process, which writes it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pytest
from _pytest.junitxml import xml_key

from hf_dist_npu._pytest.protocol import Outbox


class _Forwarder:
    """What record_testsuite_property and record_xml_attribute use of pytest's LogXML."""

    def __init__(self, family: str, outbox: Outbox) -> None:
        self.family = family
        self._outbox = outbox

    def node_reporter(self, node: object) -> "_Forwarder":
        return self

    def add_attribute(self, name: str, value: object) -> None:
        self._outbox.hold("junit", ("test", name, str(value)))

    def add_global_property(self, name: str, value: object) -> None:
        self._outbox.hold("junit", ("suite", name, str(value)))


def family(config: pytest.Config) -> str | None:
    return config.stash[xml_key].family if xml_key in config.stash else None


def portable(value: object) -> object:
    """The main process may be unable to rebuild any other value, and JUnit takes its text anyway."""
    if type(value) in (list, tuple) and all(portable(each) is each for each in value):  # type: ignore[attr-defined]
        return value
    return value if type(value) in (str, int, float, bool, type(None)) else str(value)


@contextlib.contextmanager
def forwarding(config: pytest.Config, family: str | None, outbox: Outbox) -> Iterator[None]:
    stash: Any = config.stash
    stash[xml_key] = _Forwarder(family, outbox) if family else None
    try:
        yield
    finally:
        del stash[xml_key]


def record(config: pytest.Config, entries: list[tuple[str, str, str]], nodeid: str) -> None:
    for owner, name, value in dict.fromkeys(entries):
        xml = config.stash[xml_key]
        if owner == "test":
            xml.node_reporter(nodeid).add_attribute(name, value)
        elif (name, value) not in xml.global_properties:  # fresh ranks record it again
            xml.add_global_property(name, value)
