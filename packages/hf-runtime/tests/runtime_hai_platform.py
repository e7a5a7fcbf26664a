"""A stand-in for the HAI platform, written from its protocol. It uses nothing of hf_runtime."""

import contextlib
import pickle
import random
import socket
import threading
import time

import sysv_ipc

KNOWN = {"set_whole_life_state", "receive_suspend_command", "go_suspend", "set_priority", "disable_warn"}


def whole(connection, reply):
    connection.sendall(reply)


def split(connection, reply):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for position in range(len(reply)):
        connection.sendall(reply[position : position + 1])
        time.sleep(0.3 if position == 20 else 0.002)


def late(connection, reply):
    time.sleep(1.5)
    connection.sendall(reply)


def held_open(connection, reply):
    connection.sendall(reply)
    connection.recv(1)


def missing(connection, reply):
    pass


def silent(connection, reply):
    connection.recv(1)


def dripping(connection, reply):
    for _ in range(2000):
        connection.sendall(b"N")
        time.sleep(0.05)


def oversized(connection, reply):
    connection.sendall(pickle.dumps({"success": 1, "msg": "x" * (1 << 20)}))


def garbled(connection, reply):
    connection.sendall(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")


def naming_a_global(connection, reply):
    connection.sendall(pickle.dumps({"success": 1, "msg": "ok", "extra": range(3)}))


class Platform:
    def __init__(self, port=0):
        self.requests = []
        self.headers = []
        self.manners = [whole]
        """How to answer each request in turn. The last one repeats."""
        self.suspend_key, self.watchdog_key = random.SystemRandom().sample(range(1 << 20, 1 << 31), 2)
        self.segments = []
        self.socket = socket.create_server(("127.0.0.1", port), backlog=1024)
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def env(self):
        return {
            "MARSV2_NB_NAME": "exp",
            "MARSV2_TASK_ID": "42",
            "MARSV2_TASK_TYPE": "training",
            "HF_RUNTIME_HAI_MANAGER": f"127.0.0.1:{self.socket.getsockname()[1]}",
            "HF_RUNTIME_SUSPEND_KEY": self.suspend_key,
            "HF_RUNTIME_WATCHDOG_KEY": self.watchdog_key,
        }

    @property
    def sources(self):
        return [request["source"] for request in self.requests]

    def segment(self, key, size, fill):
        self.segments.append(sysv_ipc.SharedMemory(key, sysv_ipc.IPC_CREX, size=size, init_character=fill))
        return self.segments[-1]

    def close(self):
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
        for segment in self.segments:
            with contextlib.suppress(sysv_ipc.Error):
                segment.remove()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self.socket.accept()[:1], daemon=True).start()

    def _serve(self, connection):
        with connection, contextlib.suppress(OSError):
            data = connection.recv(1024)
            length = int(data[:8])  # from the first read alone
            while len(data) != length:
                if not (more := connection.recv(1024)):
                    return
                data += more
            request = pickle.loads(data[8:])
            manner = self.manners.pop(0) if len(self.manners) > 1 else self.manners[0]
            self.headers.append((data[:8], len(data)))
            self.requests.append(request)
            accepted = request.get("source") in KNOWN and request.get("priority") != 5
            manner(
                connection, pickle.dumps({"success": int(accepted), "msg": "done" if accepted else "no such"})
            )
