"""A real S3 server on loopback, paths in it, and a proxy before it that counts bytes and injects faults."""

import contextlib
import dataclasses
import fnmatch
import functools
import http.client
import http.server
import json
import os
import random
import socket
import struct
import subprocess
import sys
import threading
import time
import types
import urllib.parse
from collections import Counter
from pathlib import Path

BUCKET = "checkpoints"
WRITER = {"AWS_ACCESS_KEY_ID": "WRITERKEY0123456", "AWS_SECRET_ACCESS_KEY": "the/writers+secret0123456789"}
READER = {"AWS_ACCESS_KEY_ID": "READERKEY0123456", "AWS_SECRET_ACCESS_KEY": "the/readers+secret0123456789"}
_PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def free_ports(count):
    """Below those that the kernel hands out, which the server's own connections could take meanwhile."""
    ports = []
    while len(ports) < count:
        port = random.SystemRandom().randrange(15000, 29000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports += [port] * (port not in ports)
    return ports


def variables(endpoint):
    """Nothing of the machine's own settings is read, and no metadata service is asked."""
    nothing = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
    return WRITER | nothing | {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}


@contextlib.contextmanager
def server(folder, host="127.0.0.1", enter=()):
    """SeaweedFS, with one bucket. Gives the variables that lead to it. `enter` is a command for its namespace."""
    identities = [
        {
            "name": name,
            "credentials": [dict(zip(["accessKey", "secretKey"], keys.values(), strict=True))],
            "actions": may,
        }
        for name, keys, may in (("writer", WRITER, ["Admin"]), ("reader", READER, ["Read", "List"]))
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
    options = {"dir": folder, "ip": "127.0.0.1", "s3.ip.bind": host, "s3.config": folder / "s3.json", **ports}
    options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 4096, "volume.max": 100}
    options |= {"s3.port.iceberg": 0, "volume.minFreeSpace": 0, "master.raftHashicorp": "true"}
    one_volume = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # a second takes it 15 s at the start
    command = [*enter, "weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=os.environ | one_volume, cwd=folder, stdout=log, stderr=log) as weed,
    ):
        try:
            env, deadline = variables(f"http://{host}:{ports['s3.port']}"), time.monotonic() + 200
            first = f"import s3fs; s3 = s3fs.S3FileSystem(); s3.makedirs({BUCKET!r}, True); s3.pipe('{BUCKET}/x', b'x' * 9999)"
            while subprocess.run(
                [*enter, sys.executable, "-c", first], env=os.environ | env, capture_output=True
            ).returncode:
                assert weed.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[
                    -3000:
                ]
            yield env
        finally:
            weed.kill()
            for path in (
                path for port in ports.values() for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock")
            ):
                path.unlink()


@functools.cache
def client(endpoint, _pid):
    import s3fs

    key, secret = WRITER.values()
    return s3fs.S3FileSystem(
        key=key, secret=secret, endpoint_url=endpoint, use_listings_cache=False, skip_instance_cache=True
    )


@dataclasses.dataclass(frozen=True, order=True)
class InBucket:
    """As much of a `Path` as the tests use. It goes straight to the server, past any proxy."""

    endpoint: str
    key: str

    def __fspath__(self):
        return f"s3://{BUCKET}/{self.key}"

    __str__ = __fspath__

    def __truediv__(self, name):
        return InBucket(self.endpoint, f"{self.key}/{name}")

    @property
    def s3(self):
        return client(self.endpoint, os.getpid())

    @property
    def name(self):
        return self.key.rpartition("/")[2]

    def keys(self):
        return [each.removeprefix(f"{BUCKET}/{self.key}/") for each in self.s3.find(f"{self}/")]

    def glob(self, pattern):
        depth = pattern.count("/") + 1
        names = {"/".join(parts[:depth]) for key in self.keys() if len(parts := key.split("/")) >= depth}
        return [self / name for name in sorted(names) if fnmatch.fnmatchcase(name, pattern)]

    def rglob(self, _):
        return [self / key for key in self.keys()]

    def iterdir(self):
        return self.glob("*")

    def exists(self):
        return self.s3.exists(str(self))

    def stat(self):
        return types.SimpleNamespace(st_size=self.s3.size(str(self)))

    def read_bytes(self):
        return self.s3.cat_file(str(self))

    def write_bytes(self, data):
        self.s3.pipe_file(str(self), bytes(data))

    def read_text(self):
        return self.read_bytes().decode()

    def write_text(self, text):
        self.write_bytes(text.encode())

    def touch(self):
        self.write_bytes(b"")

    def unlink(self):
        self.s3.rm_file(str(self))

    def unfinished_uploads(self):
        listed = self.s3.call_s3("list_multipart_uploads", Bucket=BUCKET, Prefix=f"{self.key}/")
        return [each["Key"] for each in listed.get("Uploads", ())]


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(method, path)` names what befalls a request: see `FAULTS`. `sent` counts the bytes of each key."""

    FAULTS = ("503", "reset", "answer lost", "answer cut")
    request_queue_size = 256

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.url = urllib.parse.urlsplit(endpoint).netloc, f"http://127.0.0.1:{self.server_port}"
        self.fault, self.injected, self.sent = lambda method, path: None, Counter(), Counter()
        self.counting = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that is killed hangs up."""


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(body) < size:
            return self.reset()
        fault = self.server.fault(self.command, self.path)
        self.server.injected[fault] += 1
        if fault == "reset":
            return self.reset()
        if fault in ("503", "403"):
            # As S3's errors do, this one repeats what it was sent.
            code = "SlowDown" if fault == "503" else "AccessDenied"
            data = f"<Error><Code>{code}</Code><Message>{self.headers['Authorization']}</Message></Error>".encode()
            status, headers = int(fault), [("Content-Length", len(data))]
        else:
            with contextlib.closing(http.client.HTTPConnection(self.server.target)) as upstream:
                passed = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
                upstream.request(self.command, self.path, body, passed)
                status, data = (answer := upstream.getresponse()).status, answer.read()
            own = ("content-length", "transfer-encoding", "connection")
            headers = [each for each in answer.getheaders() if each[0].lower() not in own]
            size = answer.getheader("Content-Length", 0) if self.command == "HEAD" else len(data)
            headers.append(("Content-Length", size))
        if fault == "answer lost":
            return self.reset()
        data = b"" if self.command == "HEAD" else data
        if fault == "bit flipped" and data:
            data = bytes([data[0] ^ 1]) + data[1:]
        with self.server.counting:
            self.server.sent[self.path.partition("?")[0].rpartition("/")[2]] += len(data)
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "answer cut" else data)
        return self.reset() if fault == "answer cut" else None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        os.close(self.connection.detach())

    def log_message(self, *_):
        pass
