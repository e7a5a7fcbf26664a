"""A pretend accelerator with asynchronous streams and timed events, for a CPU build of torch. It needs g++.

`load()` makes it torch's accelerator, named "npu". `torch.Stream`, `torch.Event` and `torch.accelerator` then work,
and `torch.ops.simdev.sleep(seconds)` stands for a kernel. `torch.ops.simdev.set_copy_speed(bytes_per_s)` slows
copies to and from the host, whose memory is pinned by torch_npu's calls. Load it after any fork: its streams are threads.
The library is built once, into the temporary folder. `collectives.py` has collectives that wait on the device.
"""

import hashlib
import os
import subprocess
import tempfile
import types
from pathlib import Path

import torch


class Stream(torch.Stream):
    """As the vendors' classes, this one waits in Python."""

    def wait_event(self, event: torch.Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: torch.Stream) -> None:
        self.wait_event(stream.record_event())


def _current_stream(device: object = None) -> Stream:
    now = torch.accelerator.current_stream(device)
    return Stream(stream_id=now.stream_id, device_index=now.device_index, device_type=now.device_type)


def build() -> Path:
    source, root = Path(__file__).with_name("simdev.cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    library = Path(tempfile.gettempdir()) / f"simdev-{os.getuid()}-{key}.so"
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
        flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
        subprocess.run(["g++", *flags, source, "-o", draft, "-lc10", "-ltorch_cpu"], check=True)
        draft.rename(library)
    return library


def load(name: str = "npu") -> torch.device:
    torch.ops.load_library(build())
    torch.utils.rename_privateuse1_backend(name)
    module = types.ModuleType(name)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.zeros(1, dtype=torch.uint8),
        set_rng_state=lambda state, device=None: None,
        synchronize=torch.accelerator.synchronize,
        current_stream=_current_stream,
        npurt=lambda: types.SimpleNamespace(
            npuHostRegister=lambda address, size, flags: torch.ops.simdev.pin(address, size),
            npuHostUnregister=torch.ops.simdev.unpin,
        ),
        Stream=Stream,
        Event=torch.Event,
    )
    torch._register_device_module(name, module)
    torch.utils.generate_methods_for_privateuse1_backend()
    return torch.device(name, 0)
