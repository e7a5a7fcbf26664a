"""What the checkpoint tests share."""

import contextlib
import logging

import pytest

from hf_runtime import CheckpointError

torch = pytest.importorskip("torch")
nn = torch.nn
needs_fsdp_on_cpu = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot train with FSDP on a CPU"
)


class Sums(dict):
    def __init__(self, count=0):
        self.count = count


class Tracker(Sums):
    """A stored sample names this class."""

    def state_dict(self):
        return {"items": dict(self), "twice": 2 * self.count}

    def load_state_dict(self, saved):
        self.update(saved["items"])
        self.count = saved["twice"] // 2


def local_bytes(tensor):
    """This rank's part, bit for bit."""
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    flat = local.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
    return tuple(local.shape), str(local.dtype), flat.view(torch.uint8).numpy().tobytes()


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).tolist()


def by_name(model, optimizer, look=local_bytes):
    """Each parameter with its optimiser state and learning rate."""
    rates = {id(each): group["lr"] for group in optimizer.param_groups for each in group["params"]}
    return {
        name: (look(each), {k: look(v) for k, v in optimizer.state.get(each, {}).items()}, rates[id(each)])
        for name, each in model.named_parameters()
    }


def refusal(call, *arguments, **options):
    with pytest.raises(CheckpointError) as caught:
        call(*arguments, **options)
    return str(caught.value)


@contextlib.contextmanager
def warnings_logged():
    """Like `caplog`, in a rank."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("hf_runtime").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("hf_runtime").removeHandler(handler)


def flip_a_bit(path, at=None):
    data = bytearray(path.read_bytes())
    if at is None:  # in a manifest, one of a checksum that every restore needs
        at = (
            data.index(b'"xxh3": "', data.index(b"rank-0")) + 9
            if path.name == "manifest.json"
            else len(data) // 2
        )
    data[at] ^= 1
    path.write_bytes(data)


def cut_short(path, size=20):
    path.write_bytes(path.read_bytes()[:size])


def tensor_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("step-*/*.distcp"))


def mesh_of(**sizes):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
