"""What is planned: a model, a cluster and a batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hf_autosettings._input.fields import Fields
from hf_autosettings._input.files import PathLike
from hf_autosettings._model.load import ModelSource, load_model
from hf_autosettings._model.model import Model
from hf_autosettings._spec.device import Default, DefaultFloat, DefaultInt, Device, load_device
from hf_autosettings._spec.framework import default_framework, load_framework
from hf_autosettings._spec.layout import MAX_DEVICES
from hf_autosettings._spec.network import BLANK, cluster_of, host_of
from hf_autosettings._spec.profile import Profile, load_profile


@dataclass(frozen=True, init=False)
class Job:
    """Names and paths are resolved at once. `dataclasses.replace` makes variations.

    What was not stated about the nodes follows a variation: half the devices a node have half its network.
    """

    model: Model
    device: Device
    devices: int
    global_batch: int
    seq_len: int
    framework: str
    devices_per_node: int
    node_network_gbps: float
    nvlink_domain: int
    profile: Profile
    min_free_gib: (
        float | None
    )  # What a pick must leave. None is the usual margin, and 0 asks for speed alone.

    def __init__(
        self,
        model: ModelSource,
        *,
        device: Device | PathLike,
        devices: int,
        global_batch: int,
        seq_len: int,
        framework: str | None = None,
        devices_per_node: int | None = None,
        node_network_gbps: float | None = None,
        nvlink_domain: int | None = None,
        images_per_sequence: int | None = None,
        profile: Profile | PathLike | None = None,
        min_free_gib: float | None = None,
    ) -> None:
        given = Fields(locals(), "the job")
        model, device = load_model(model), load_device(device)
        devices = given.integer("devices", most=MAX_DEVICES)
        if images_per_sequence is not None:
            if not model.vision:
                raise given.error(f"{model.name} has no vision encoder. Leave out 'images_per_sequence'.")
            model = model.with_vision(replace(model.vision, images=given.integer("images_per_sequence")))
        vars(self).update(
            model=model,
            device=device,
            devices=devices,
            global_batch=given.integer("global_batch"),
            seq_len=given.integer("seq_len"),
            framework=load_framework(given.text("framework", default=default_framework(device.kind))).name,
            **_nodes(given, device, devices),
            profile=load_profile(profile),
            min_free_gib=None if min_free_gib is None else given.number("min_free_gib", zero_ok=True),
        )
        if (self.min_free_gib or 0) >= device.memory_gib:
            raise given.error(
                f"'min_free_gib' is {min_free_gib:g}, but {device.name} has {device.memory_gib:g} GiB in all. Lower it."
            )
        if model.vision and model.vision.tokens > self.seq_len:
            raise given.error(
                f"its images take {model.vision.tokens} tokens, more than 'seq_len' ({self.seq_len}). Raise that."
            )

    @property
    def devices_per_host(self) -> int:
        """The ranks that one launcher starts: `devices_per_node`, unless that stands for a super-node."""
        return int(host_of(self.device, self.devices_per_node))

    @property
    def ranks_per_launcher(self) -> int:
        """As many as a host has, or fewer, so that all hosts start the same number."""
        most = min(self.devices_per_host, self.devices)
        return max(count for count in range(1, most + 1) if self.devices % count == 0)


def _nodes(given: Fields, device: Device, devices: int) -> dict[str, float]:
    readers: dict[str, Callable[[str], float]] = {
        "devices_per_node": given.integer,
        "node_network_gbps": given.number,
        "nvlink_domain": given.integer,
    }
    stated = {
        name: read(name)
        for name, read in readers.items()
        if given.has(name) and not isinstance(given.values[name], Default)
    }
    usual_node = {"devices_per_node": devices if device.kind == "cpu" else BLANK}
    per_node, gbps, domain = cluster_of(device, **usual_node | stated)
    if stated.get("nvlink_domain", domain) < per_node:
        raise given.error(
            f"'nvlink_domain' is {stated['nvlink_domain']}, but a node has {per_node} devices. "
            "Raise it, or lower 'devices_per_node'."
        )
    return {
        "devices_per_node": DefaultInt(per_node),
        "node_network_gbps": DefaultFloat(gbps),
        "nvlink_domain": DefaultInt(domain),
        **stated,
    }
