"""Shared memory counts towards its writer's cgroup, at whose limit the kernel kills and gives no error."""

import contextlib
import functools
import re
from pathlib import Path

_ROOT, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_NO_LIMIT = 1 << 62
# For versions 2 and 1: the line in /proc, the mount, the files of the limit and the use, and the prefix in memory.stat.
_VERSIONS = (
    ("0:", "", "memory.max", "memory.current", ""),
    (r"\d+:memory", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def exceeded_limit(more_bytes: int, spare_share: float = 0) -> int | None:
    """A limit that so much more would pass, even if the kernel dropped all cached files."""
    for folder, limit_file, use_file, prefix in _groups():
        with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
            if (limit := int((folder / limit_file).read_text())) < _NO_LIMIT:
                cached = re.findall(
                    rf"(?m)^{prefix}(?:active_file|inactive_file|slab_reclaimable) (\d+)",
                    (folder / "memory.stat").read_text(),
                )
                used = int((folder / use_file).read_text()) - sum(map(int, cached))
                if used + more_bytes > limit * (1 - spare_share):
                    return limit
    return None


@functools.cache
def _groups() -> list[tuple[Path, str, str, str]]:
    """With those above, whose limits hold too. A container sees its own at the root."""
    text = _OWN.read_text(errors="replace") if _OWN.exists() else ""
    return [
        (_ROOT / mount / folder, limit_file, use_file, prefix)
        for line, mount, limit_file, use_file, prefix in _VERSIONS
        for own in map(Path, re.findall(rf"(?m)^{line}:/(.*)", text))
        for folder in (own, *own.parents)
        if (_ROOT / mount / folder / limit_file).exists()
    ]
