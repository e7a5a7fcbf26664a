"""Which checkpoints go once a new one is whole."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from hf_runtime._checkpoint.storage.base import Entry
from hf_runtime._checkpoint.storage.manifest import manifest_or_damage, read_manifest
from hf_runtime._files import NewerFormatError


class Retention(NamedTuple):
    keep: int | None = None
    keep_every: int | None = None


def prune(saved: Entry, retention: Retention, unsound: Collection[Entry] = ()) -> None:
    """Keeps `keep` sound steps up to the one just saved. Later steps, and other histories, are left alone."""
    (keep, keep_every), kept_steps, history = retention, set[int](), read_manifest(saved).point.history
    entries = [each for each in saved.storage.entries() if each <= saved]
    revisions = Counter(each.step for each in entries)
    for entry in entries:
        is_milestone = keep is None or (keep_every is not None and entry.step % keep_every == 0)
        if is_milestone and revisions[entry.step] == 1 and len(kept_steps) >= (keep or 0):
            continue  # whatever its manifest says
        try:
            manifest = None if isinstance(found := manifest_or_damage(entry), str) else found
        except NewerFormatError:
            continue
        if not (history.includes(manifest.point) if manifest else entry.looks_ours()):
            continue
        # Of the checkpoints that have diverged, only the latest stays, to be looked at.
        has_diverged = manifest is not None and manifest.not_finite is not None and entry != saved
        is_surplus = has_diverged or len(kept_steps) >= (keep or 0)
        if entry.step in kept_steps or (is_surplus and not is_milestone):
            saved.storage.remove(entry)
        elif manifest and not manifest.objection and entry not in unsound:
            kept_steps.add(entry.step)
