"""The rules of `CUDA_VISIBLE_DEVICES` and `ASCEND_RT_VISIBLE_DEVICES`."""

import re
from collections.abc import Sequence
from itertools import takewhile

from hf_numa._warn import warn_once


def parse_cuda(value: str) -> list[int] | list[str]:
    """The entries as written: indices, UUID prefixes or MIG ids, never a mix."""
    for prefix in ("GPU-", "MIG-"):
        if value.startswith(prefix):
            names = list(takewhile(lambda entry: entry[:4] == value[:4], value.split(",")))
            return names if len(set(names)) == len(names) else []
    indices: list[int] = []
    for entry in value.split(","):
        number = re.match(r"[+-]?[0-9]{1,99}", entry.strip())  # like strtoul, ignores what follows
        if number is None or int(number[0]) < 0:
            break
        if int(number[0]) in indices:
            return []
        indices.append(int(number[0]))
    return indices


def select_cuda(entries: Sequence[int | str], uuids: Sequence[str | None]) -> list[int]:
    """Positions in `uuids` of the GPUs that indices or UUID prefixes name, up to the first absent one."""
    chosen: list[int] = []
    for entry in entries:
        if isinstance(entry, int):
            matches = [entry] if entry < len(uuids) else []
        else:
            matches = [position for position, uuid in enumerate(uuids) if uuid and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen.append(matches[0])
    return chosen


def select_ascend(value: str | None, count: int) -> list[int]:
    """Positions of the visible NPUs among `count`. A list that does not ascend hides them all."""
    if value is None:
        return list(range(count))
    chosen: list[int] = []
    for entry in re.split(r"[^0-9,]", value, maxsplit=1)[0].split(","):
        if not entry or int(entry[:99]) >= count:
            break
        if chosen and int(entry) <= chosen[-1]:
            return []
        chosen.append(int(entry))
    return chosen


def warn_of_misspelling(variable: str, value: str, count: int) -> None:
    warn_once(
        f"{variable}={value!r} is read only in part, and selects {count} of the devices. "
        "List each id, with commas and no spaces or ranges, as in 0,1,2,3."
    )
