"""One save. Every process takes each step. A process writes its own rank's state, or snapshots of several."""

import functools
import shutil
import time
from collections.abc import Callable, Mapping
from typing import Any

from hf_runtime._checkpoint import tensors
from hf_runtime._checkpoint.collective import replicas
from hf_runtime._checkpoint.collective.ranks import DiskFullError, Ranks
from hf_runtime._checkpoint.state import outlines
from hf_runtime._checkpoint.state.capture import Capture
from hf_runtime._checkpoint.storage import checksums, tensor_files
from hf_runtime._checkpoint.storage.base import Entry, Storage
from hf_runtime._checkpoint.storage.history import Point
from hf_runtime._checkpoint.storage.manifest import rank_file, write_manifest
from hf_runtime._checkpoint.storage.retry import with_retries
from hf_runtime._errors import CheckpointError

_Findings = tuple[list[replicas.Offer], str | None, int]


class Save:
    def __init__(self, ranks: Ranks, captures: Mapping[int, Capture], *, is_aside: bool = False) -> None:
        """One that `is_aside` takes no lock, and is never listed."""
        self._ranks, self._captures, self._is_aside = ranks, captures, is_aside
        self._by_digest: dict[bytes, Any] = {}

    def plan(self) -> None:
        """Compares every byte of every rank's tensors, and sets `size_bytes` and `not_finite`."""

        def assign(by_process: list[dict[int, _Findings]]) -> list[Any]:
            found = {rank: findings for each in by_process for rank, findings in each.items()}
            by_rank = [found[rank] for rank in range(len(found))]
            self._wholes, shares = replicas.assign([offers for offers, _, _ in by_rank])
            not_finite = next((name for _, name, _ in by_rank if name), None)
            size_bytes = sum(share.size_bytes for share in shares) + sum(size for _, _, size in by_rank)
            return [({rank: shares[rank] for rank in each}, not_finite, size_bytes) for each in by_process]

        self._shares: dict[int, replicas.Share]
        self.not_finite: str | None
        self.size_bytes: int
        self._shares, self.not_finite, self.size_bytes = self._ranks.exchange(
            lambda: {rank: self._examine(capture) for rank, capture in self._captures.items()}, assign
        )

    def _examine(self, capture: Capture) -> _Findings:
        offers, not_finite = [], None
        for name, taken in capture.taken.items():
            chunks = []
            for offsets, tensor in taken.pieces:
                host = tensors.on_host(tensor)
                chunks.append(tensors.Chunk(offsets, tuple(host.shape), tensors.digest(host)))
                self._by_digest[chunks[-1].digest] = tensor
                if taken.is_parameter and not not_finite:
                    # A frozen parameter can be a mask of infinities.
                    not_finite = (
                        None if tensors.is_finite(host, may_be_infinite=not taken.is_trained) else name
                    )
            offers.append(replicas.Offer(name, taken.stored.shape, taken.stored.dtype, taken.leader, chunks))
        return offers, not_finite, len(capture.pickled)

    def store(
        self, storage: Storage, point: Point, began_at: float, check: Callable[[], None] | None
    ) -> Entry:
        """Call after `plan`. Once all is written, `check` may still refuse what it was written from."""
        ranks, scratch = self._ranks, None

        def begin() -> Entry:
            if self._is_aside:
                return storage.aside(point.step)
            storage.lock()
            storage.clear_leftovers()
            return storage.begin(point.step)

        def commit() -> Entry:
            storage.confirm(entry, sealed)
            write_manifest(entry, point, sealed, time.time() - began_at, self.not_finite)
            return entry if self._is_aside else storage.commit(entry)

        try:
            scratch = entry = ranks.on_rank_0(begin)
            sealed = self._write(entry)
            ranks.gather_apply(lambda: check and check())
            return ranks.on_rank_0(commit)
        except CheckpointError as error:
            ranks.on_rank_0(lambda: storage.abandon(scratch) if scratch else None)
            if not (isinstance(error, DiskFullError) and storage.folder):
                raise
            folder = next(each for each in (storage.folder, *storage.folder.parents) if each.exists())
            raise DiskFullError(
                f"{error}. It needs about {self.size_bytes:,} bytes, and the disk has "
                f"{ranks.on_rank_0(lambda: shutil.disk_usage(folder).free):,} bytes free. "
                "Make room, raise the quota or lower `keep`: old steps go only once a new one is whole"
            ) from error

    def _write(self, entry: Entry) -> checksums.Checksums:
        """Returns the checksums on rank 0."""
        sealed = {}

        def write_share(rank: int, share: replicas.Share) -> tuple[dict[bytes, Any], checksums.Checksums]:
            mine = {digest: tensor for digest, tensor in self._by_digest.items() if digest in share.writes}
            places, files = tensor_files.write(entry, rank, mine)
            with checksums.sealing(entry, rank_file(rank), files) as file:
                file.write(outlines.encode(self._captures[rank].pickled, share.keys))
            return places, files

        def write_index(by_process: list[list[tuple[dict[bytes, Any], checksums.Checksums]]]) -> None:
            everywhere = {}
            for places, files in (each for shares in by_process for each in shares):
                everywhere.update(places)
                sealed.update(files)
            sealed.update(tensor_files.write_index(entry, self._wholes, everywhere))

        writes = [functools.partial(write_share, *each) for each in self._shares.items()]
        self._ranks.gather_apply(lambda: list(map(with_retries, writes)), write_index)
        return sealed
