"""What `doctor` should find: from a device's data sheet, an earlier report, or the network's rate."""

import difflib
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_dist_npu._checks.data_sheets import SHEETS
from hf_dist_npu._checks.links import Expected, typical

FORMAT, VERSION = "hf-dist-npu-doctor", 1
# Estimates of what sound hardware reaches of its peak. Over PCIe, a transfer may pass through the host.
_SHARE_OF_PEAK = 0.7
_SHARE_OF_PCIE = 0.35


def expect(device: str | None, baseline: Path | None, network_gbps: float | None) -> Expected:
    expected = _of_device(device) if device is not None else _of_report(baseline) if baseline else Expected()
    if network_gbps is None:
        return expected
    if not 0 < network_gbps < math.inf:
        raise ValueError(f"--network-gbps must be more than 0, not {network_gbps:g}.")
    source = " and ".join(filter(None, [expected.source, f"a network of {network_gbps:g} Gb/s"]))
    return replace(expected, source=source, between_nodes_gb_s=_SHARE_OF_PEAK * network_gbps / 8)


def _of_device(given: str) -> Expected:
    name = given.strip().lower()
    if name not in SHEETS:
        near = [each for each in SHEETS if name in each] or difflib.get_close_matches(name, SHEETS) or SHEETS
        raise ValueError(
            f"--device {given!r} is not known. Choose from {', '.join(near)}; "
            "or give --baseline the report of a sound cluster."
        )
    sheet = SHEETS[name]
    return Expected(
        f"the data sheet of {name}",
        sheet.backend,
        _SHARE_OF_PEAK * sheet.tflops * 1000,
        (_SHARE_OF_PCIE if sheet.over_pcie else _SHARE_OF_PEAK) * sheet.pair_gb_s,
        _SHARE_OF_PEAK * sheet.network_gbps / 8,
    )


def _of_report(path: Path) -> Expected:
    fix = "Give a file that `hf-dist-npu doctor --output` wrote."
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"--baseline {path} cannot be read: {error}. {fix}") from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f"--baseline {path} is not a report of doctor. {fix}")
    if (version := report.get("version")) != VERSION:
        raise ValueError(f"--baseline {path} has version {version!r}, not {VERSION}. Upgrade hf-dist-npu.")
    try:
        backend = next((check["detail"] for check in report["checks"] if check["name"] == "backend"), None)
        gflops = _typical([device["gflops"] for device in report["devices"]])
        within, between = (
            _typical([link["bandwidth_gb_s"] for link in report["links"] if _is_between(link) is kind])
            for kind in (False, True)
        )
        was_slow = any(finding["kind"] == "cluster" for finding in report.get("findings", []))
    except KeyError as error:
        raise ValueError(f"--baseline {path} lacks the key {error}. {fix}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"--baseline {path} is damaged: {error}. {fix}") from None
    if gflops is None:
        raise ValueError(f"--baseline {path} holds no measurements. Give the report of a sound cluster.")
    if was_slow:
        raise ValueError(
            f"--baseline {path} is the report of a slow cluster. Give that of a sound one; "
            "or, to accept these speeds, make a report without --device, --baseline and --network-gbps."
        )
    return Expected(str(path), backend, gflops, within, between)


def _is_between(link: dict[str, Any]) -> bool:
    if not isinstance(value := link["between_nodes"], bool):
        raise TypeError(f"between_nodes is {value!r}, and not true or false")
    return value


def _typical(speeds: list[Any]) -> float | None:
    for speed in speeds:
        if type(speed) not in (int, float) or not 0 < speed < math.inf:
            raise ValueError(f"{speed!r} is not a speed")
    return typical(speeds) if speeds else None
