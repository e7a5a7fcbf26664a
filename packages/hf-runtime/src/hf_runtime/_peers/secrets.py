"""How two ranks come by a secret that the job's store, which anyone can read, never holds.

Unless the user gives one, the dialling rank makes one up, and leaves it for a moment in a file that only its
owner can read. The other rank finds it there if the two share that place.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from hf_runtime import _environment
from hf_runtime._errors import CheckpointError, ClusterError

VARIABLE = "HF_RUNTIME_SECRET"
IN_BUCKET = ".links"
_SECRET_BYTES = 32
_SHORTEST_GIVEN = 16  # whoever reads the store can try guesses at leisure


class Bucket(Protocol):
    """Where the checkpoints are, if that is no folder. Only the job's owner is to read it."""

    def put(self, name: str, data: bytes) -> None: ...

    def find(self, name: str) -> bytes | None: ...

    def delete(self, name: str) -> None: ...


class Secrets:
    def __init__(self, folder: Path | Bucket | None) -> None:
        """Whoever can write to the checkpoint `folder` is trusted. Without one, a link is for votes alone."""
        given = _environment.text(VARIABLE)
        if 0 < len(given) < _SHORTEST_GIVEN:
            raise ClusterError(
                f"{VARIABLE} must have at least {_SHORTEST_GIVEN} characters. Make one with `openssl rand -hex 32`."
            )
        self._folder = folder
        # Votes are single bits, and nodes that only vote need share nothing.
        is_open = folder is None and not _environment.is_on_one_node()
        self._fixed = os.fsencode(given) if given or is_open else None
        places = ("/dev/shm", _environment.text("TMPDIR", default="/tmp"), folder, os.path.expanduser("~"))
        self._places = [Path(each) if isinstance(each, str) else each for each in places if each]

    @property
    def places(self) -> range:
        return range(len(self._places) if self._fixed is None else 1)

    @contextlib.contextmanager
    def left_in(self, place: int, name: bytes) -> Iterator[bytes | None]:
        """None if nothing private can be left there."""
        if self._fixed is not None:
            yield self._fixed
            return
        secret = None
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, CheckpointError):
                made = os.urandom(_SECRET_BYTES)
                if isinstance(where := self._places[place], Path):
                    with open(path := self._path(where, name), "xb", opener=_open_private) as file:
                        stack.callback(path.unlink, missing_ok=True)
                        # Some file systems ignore the mode.
                        if os.fstat(file.fileno()).st_mode & (stat.S_IROTH | stat.S_IWOTH) == stat.S_IROTH:
                            raise PermissionError
                        file.write(made)
                else:
                    where.put(key := f"{IN_BUCKET}/{name.hex()}", made)
                    stack.callback(where.delete, key)
                secret = made
            yield secret

    def found_in(self, place: int, name: bytes) -> bytes | None:
        if self._fixed is not None:
            return self._fixed
        with contextlib.suppress(OSError, IndexError, CheckpointError):
            if not isinstance(where := self._places[place], Path):
                return where.find(f"{IN_BUCKET}/{name.hex()}")
            with open(self._path(where, name), "rb", opener=_open_private) as file:
                found = os.fstat(file.fileno())
                # In a folder that all can write to, a hard link would pass off any file of ours as a secret.
                is_ours = found.st_uid == os.geteuid() and found.st_nlink == 1 and not found.st_mode & 0o077
                if found.st_size == _SECRET_BYTES and (is_ours or where == self._folder):
                    return file.read()
        return None

    def _path(self, folder: Path, name: bytes) -> Path:
        if folder == self._folder:
            folder.mkdir(parents=True, exist_ok=True)  # on both ends, as NFS remembers that it was absent
        return folder / f".hf-runtime-link-{name.hex()}"

    def none_shared(self, rank: int, peer: int) -> ClusterError:
        if self._fixed is not None:
            return ClusterError(f"Ranks {rank} and {peer} differ in {VARIABLE}. Give all ranks the same.")
        return ClusterError(
            f"Rank {rank} cannot prove to rank {peer} that it belongs to this job, as the two share no folder "
            f"that they can write to (tried {', '.join(map(str, self._places))}). Put the checkpoints on a "
            f"shared file system or in a bucket, or set {VARIABLE} to the same random text on all nodes."
        )


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
