"""Running Ascend's `npu-smi`, and reading its tables."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from hf_numa._errors import NumaError
from hf_numa._idlist import parse_list
from hf_numa._read import pci
from hf_numa._read.tools import run
from hf_numa._read.visible import select_ascend
from hf_numa._topology import Health

# Where the driver installs the tool. A user's PATH often lacks these.
_TOOL_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/local/Ascend/driver/tools")
# `id name | health`, or on an Ascend 950 `id | name | health`.
_FIRST_ROW = re.compile(r"\|\s*([0-9]{1,6})(?:\s+\|?|\|)\s*(?!N/?A\b)(\w[^|:]*)\|\s*([A-Za-z][^|:]*)\|")
# `chip [device id] | address`, or on an Ascend 950 `| | address`.
_SECOND_ROW = re.compile(r"\|\s*(?:[0-9]{1,6}(?:\s+([0-9]{1,6}))?\s*)?(?:\|\s*)+([^|\s][^|]*)\|(.*)")
# A first row of which little more than the id can be read.
_DAMAGED_ROW = re.compile(r"\|\s*([0-9]{1,6})\b\s*\|?([^|]*)\|?([^|]*)")
_BUS_ID = re.compile(r"\|\s*[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:")
UNKNOWN = "UNKNOWN"


@dataclass(frozen=True)
class Chip:
    id: int
    name: str
    health: str
    address: str | None = None
    memory_bytes: int | None = None
    used_bytes: int | None = field(default=None, compare=False)  # of the moment, and not of the chip


def parse_info(listing: str) -> list[Chip]:
    """Each chip takes two rows. One that cannot be read keeps its place. A listing without any is an error."""
    chips: list[Chip] = []
    awaits_second_row = False
    for line in map(str.strip, listing.splitlines()):
        if re.search(r"process\s+id", line.lower()):  # the table of processes has rows like those of chips
            break
        first = _FIRST_ROW.match(line)
        # The second row of a chip with no address reads `chip id | NA`.
        if first and not (first[2].strip().isdecimal() and first[3].strip() in ("NA", "N/A")):
            chips.append(Chip(int(first[1]), first[2].strip(), first[3].strip()))
            awaits_second_row = True
        elif awaits_second_row and (second := _SECOND_ROW.match(line)):
            # Used and total. HBM is the last column.
            sizes_mib = re.findall(r"([0-9]{1,9})\s*/\s*([1-9][0-9]{0,8})", second[3])
            chips[-1] = replace(
                chips[-1],
                id=int(second[1] or chips[-1].id),
                address=pci.normalize_address(second[2]),
                memory_bytes=int(sizes_mib[-1][1]) << 20 if sizes_mib else None,
                used_bytes=int(sizes_mib[-1][0]) << 20 if sizes_mib else None,
            )
            awaits_second_row = False
        elif _BUS_ID.search(line):
            raise NumaError(f"`npu-smi info` has a row of an NPU whose id cannot be read: {line[:200]!r}.")
        elif damaged := _DAMAGED_ROW.match(line):
            name, health = damaged[2].strip(), damaged[3].strip()
            is_a_verdict = health.isalpha() and health not in ("OK", "NA")
            chips.append(Chip(int(damaged[1]), name or UNKNOWN, health if is_a_verdict else UNKNOWN))
            awaits_second_row = True
    if not chips:
        raise NumaError(f"Found no NPU in the output of `npu-smi info`, which starts {listing[:200]!r}.")
    return sorted(chips, key=lambda chip: chip.id)


def parse_topo(listing: str) -> dict[int, frozenset[int]]:
    """The CPU affinity column, which not every generation prints."""
    affinities = {}
    for line in listing.splitlines():
        if row := re.fullmatch(r"NPU([0-9]{1,6})\s.*\s([0-9][0-9,-]*)", line.strip()):
            with contextlib.suppress(ValueError):
                affinities[int(row[1])] = parse_list(row[2])
    return affinities


def npu_health() -> dict[int, str]:
    """What `npu-smi` says of each NPU now, such as OK or Alarm, by the machine's own ids.

    Empty without the tool. If it fails, `NumaError` says how.
    """
    return {chip.id: chip.health for chip in _chips_now()}


def _chips_now() -> list[Chip]:
    tool = find_npu_smi()
    return parse_info(run(tool, "info")) if tool else []


class NpuWatch:
    def __init__(self) -> None:
        self._ids: list[int] = []  # chosen once, since a chip that drops out shifts the others' places

    def read(self) -> Iterator[Health]:
        chips = {chip.id: chip for chip in _chips_now()}
        visible = select_ascend(os.environ.get("ASCEND_RT_VISIBLE_DEVICES"), len(chips))
        self._ids = self._ids or [list(chips)[position] for position in visible]
        for number in self._ids:
            chip = chips.get(number, Chip(number, UNKNOWN, "no longer listed by npu-smi"))
            faults = () if chip.health.upper() == "OK" else (chip.health,)
            yield Health("npu", f"NPU {number}", faults, chip.used_bytes, chip.memory_bytes)


def find_npu_smi() -> str | None:
    """The path of Ascend's `npu-smi`: on PATH, or where the driver installs it. None if it is in neither."""
    for folder in (*os.get_exec_path(), *_TOOL_FOLDERS):
        tool = os.path.join(folder, "npu-smi")
        if os.path.isfile(tool) and os.access(tool, os.X_OK):
            return tool
    return None
