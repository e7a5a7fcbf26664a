"""S3 and the stores that speak its protocol, where parts go side by side and each is tried again by itself."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hf_runtime._checkpoint.storage.base import OUR_FOLDER, SCRATCH, STEP
from hf_runtime._checkpoint.storage.objects import DeniedError, ObjectStorage, Upload
from hf_runtime._errors import CheckpointError

_log = logging.getLogger("hf_runtime")
_PARTS_AT_ONCE = 4


class S3Storage(ObjectStorage):
    _UNFIT = r"^/|//+[^/]|(^|/)\.\.?(/|$)"

    def __init__(self, location: str) -> None:
        super().__init__("s3://" + location.partition("://")[2])

    def _key(self, name: str) -> str:
        return f"{self.path('')}/{name}".partition("/")[2]

    def call(self, action: str, name: str, method: str, **arguments: Any) -> Any:
        def request() -> Any:
            return self.client.call_s3(method, Bucket=self.path("").partition("/")[0], **arguments)

        return self.ask(action, name, request)

    def _kind(self, error: Exception) -> str:
        answer = getattr(error.__cause__, "response", None)
        code = answer.get("Error", {}).get("Code", "") if isinstance(answer, dict) else ""
        return code if str(code).isalnum() else super()._kind(error)

    def _listed(self, start: str, **options: str) -> list[str]:
        """The names that begin so. s3fs would take a missing bucket for an empty one."""
        found, prefix = [], self._key(start)
        while True:
            page = self.call("listing", start, "list_objects_v2", Prefix=prefix, **options)
            found += [each["Key"] for each in page.get("Contents", ())]
            found += [each["Prefix"].rstrip("/") for each in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return [each.removeprefix(self._key("")) for each in found]
            options["ContinuationToken"] = page["NextContinuationToken"]

    def names(self, prefix: str = "") -> list[str]:
        below = prefix and f"{prefix}/"
        return [name for each in self._listed(below, Delimiter="/") if (name := each.removeprefix(below))]

    def _steps(self) -> dict[str, list[str]]:
        steps = defaultdict(list)
        for folder, _, file in (each.partition("/") for each in self._listed("step-")):
            if STEP.fullmatch(folder) and file:
                steps[folder].append(file)
        return steps

    def get(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        span = {"max_concurrency": 1} if end is None else {"start": start, "end": end}  # or it asks the size
        return self.ask("reading", name, lambda: bytes(self.client.cat_file(self.path(name), **span)))

    def put_first(self, name: str, data: bytes) -> None:
        try:
            self.call("writing", name, "put_object", Key=self._key(name), Body=data, IfNoneMatch="*")
        except FileExistsError:
            pass
        except CheckpointError:  # not every store has that condition
            super().put_first(name, data)

    def delete(self, name: str) -> None:
        def delete(each: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self.call("deleting", each, "delete_object", Key=self._key(each))

        self.each(delete, [each for each in self._listed(name) if f"{each}/".startswith(f"{name}/")])

    def check(self, *, will_write: bool) -> None:
        super().check(will_write=will_write)
        if will_write:
            self._uploads(SCRATCH)

    def clear_leftovers(self) -> None:
        for name, number in (*self._uploads("step-"), *self._uploads(SCRATCH)):
            if OUR_FOLDER.fullmatch(name.partition("/")[0]):
                self._abort(name, number)
        super().clear_leftovers()

    def _uploads(self, start: str) -> list[tuple[str, str]]:
        """Those that were begun and not finished. No listing of files shows their parts, but they are paid for."""
        found, options = [], {"Prefix": self._key(start)}
        while True:
            try:
                page = self.call("listing the unfinished uploads of", "", "list_multipart_uploads", **options)
            except DeniedError as error:
                raise DeniedError(f"{error}: it takes s3:ListBucketMultipartUploads") from None
            found += [(each["Key"], each["UploadId"]) for each in page.get("Uploads", ())]
            if not page.get("IsTruncated"):
                return [(key.removeprefix(self._key("")), number) for key, number in found]
            options |= {key: page.get(f"Next{key}", "") for key in ("KeyMarker", "UploadIdMarker")}

    def _abort(self, name: str, number: str) -> None:
        try:
            with contextlib.suppress(FileNotFoundError):
                self.call(
                    "giving up the upload of",
                    name,
                    "abort_multipart_upload",
                    Key=self._key(name),
                    UploadId=number,
                )
        except DeniedError as error:  # no reason to lose a save
            _log.warning(
                "The parts of a killed save stay, since %s: it takes s3:AbortMultipartUpload.", error
            )

    @contextlib.contextmanager
    def _upload(self, name: str) -> Iterator[Upload]:
        with ThreadPoolExecutor(_PARTS_AT_ONCE, "hf-runtime-upload") as pool:
            yield _Multipart(self, name, self._key(name), pool)


class _Multipart:
    def __init__(self, storage: S3Storage, name: str, key: str, pool: ThreadPoolExecutor) -> None:
        self._storage, self._name, self._pool, self._size = storage, name, pool, 0
        self._sent: list[Future[dict[str, Any]]] = []
        self._upload = {"Key": key}
        self._upload["UploadId"] = self._call("create_multipart_upload")["UploadId"]

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._storage.call("writing", self._name, method, **self._upload, **arguments)

    def add(self, part: bytearray) -> None:
        def send(number: int) -> dict[str, Any]:
            return {
                "PartNumber": number,
                "ETag": self._call("upload_part", PartNumber=number, Body=part)["ETag"],
            }

        if len(self._sent) >= _PARTS_AT_ONCE:  # which bounds the memory
            self._sent[-_PARTS_AT_ONCE].result()
        self._sent.append(self._pool.submit(send, len(self._sent) + 1))
        self._size += len(part)

    def finish(self) -> None:
        parts = [each.result() for each in self._sent]
        with contextlib.suppress(FileNotFoundError):  # as when only the answer to a first try was lost
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        if self._storage.size(self._name) != self._size:
            raise CheckpointError(f"the store has not kept {self._name} whole")
