"""Models, by the names of their entries, without the prefixes that wrappers add."""

import contextlib
import sys
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterator
from functools import cached_property
from typing import Any

import torch
from torch.nn.modules.module import _IncompatibleKeys

from hf_runtime._checkpoint import tensors
from hf_runtime._checkpoint.state import objects, outlines, tree
from hf_runtime._checkpoint.state.parts.base import Part, is_a
from hf_runtime._checkpoint.state.source import Source
from hf_runtime._checkpoint.state.tree import Path, dotted
from hf_runtime._checkpoint.tensors import Stored
from hf_runtime._errors import CheckpointError

# These two leave their own name out of a state dict already.
_SILENT_WRAPPERS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked", "_extra_state")


def is_statistic(name: str) -> bool:
    """The entries that may differ between replicas, where no module is at hand to say which are buffers."""
    return name.endswith(_STATISTICS)


class Weights(Part):
    """What a model's `state_dict()` returned."""

    converts = True
    load_order = 0

    @staticmethod
    def handles(value: Any) -> bool:
        return isinstance(value, OrderedDict) and hasattr(value, "_metadata")

    @cached_property
    def current(self) -> Any:
        return self.live

    @cached_property
    def parameter_names(self) -> set[str]:
        return {name for name in self.current if not is_statistic(name)}

    def is_trained(self, name: str) -> bool:
        """Without the module, only the name tells a parameter from a buffer."""
        return name.endswith(("weight", "bias")) and tensors.has_shape(self.current[name])

    def facts(self) -> dict[str, Any]:
        return {"buffers": sorted(set(self.current) - self.parameter_names)}

    def choose(self, source: Source) -> Any:
        own = self.saved_names(source.own(self.path), source)
        if not source.resized and isinstance(own, dict) and own.keys() == self.current.keys():
            path, chosen = self.path, own
        else:
            path, merged = source.by_name(self.path, lambda merged: self.current.keys() <= merged.keys())
            merged = self.saved_names(merged, source)
            chosen = {name: self._entry(name, own, merged, source) for name in self.current}
        source.claim(path, (), map(self.as_saved, chosen))
        for name, saved in chosen.items():
            live = self.current[name]
            if tensors.has_shape(live) and self.has_fixed_shape(name):
                value = objects.preview(saved) if objects.is_packed(saved) else saved
                shape = tuple(value.shape) if isinstance(value, Stored) or tensors.has_shape(value) else None
                if shape != tuple(live.shape):
                    raise CheckpointError(
                        f"it is of another model: {dotted((*self.path, name))} has shape {shape} there "
                        f"and {tuple(live.shape)} here"
                    )
        return chosen

    def _entry(self, name: str, own: Any, merged: dict[str, Any], source: Source) -> Any:
        if name not in merged:
            raise CheckpointError(
                f"it is of another model: only one of the two has {dotted((*self.path, name))}"
            )
        if not outlines.differs(merged[name]):
            return merged[name]
        if name in self.parameter_names:
            raise source.ambiguous((*self.path, name))
        if source.resized or tree.at(own, (name,)) is tree.ABSENT:
            source.warn_of_difference((*self.path, name))
        return own[name] if isinstance(own, dict) and name in own else outlines.first(merged[name])

    def saved_names(self, saved: Any, source: Source) -> Any:
        """For a wrapper whose prefix was once stored."""
        return saved

    def as_saved(self, name: str) -> str:
        return name

    def has_fixed_shape(self, name: str) -> bool:
        return name in self.parameter_names

    def load(self, saved: Any) -> None:
        self.live.update(saved)


class Model(Weights):
    @staticmethod
    def handles(value: Any) -> bool:
        return isinstance(value, torch.nn.Module)

    @cached_property
    def has_fsdp_1(self) -> bool:
        one_of_each_class = {type(module): module for module in self.live.modules()}
        return any(map(is_fsdp_1, one_of_each_class.values()))

    @contextlib.contextmanager
    def sharded_state_dicts(self) -> Iterator[None]:
        """Keeps FSDP1 from gathering the whole model on every rank."""
        if not self.has_fsdp_1:
            yield
            return
        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch deprecates the calls that we make here
            with FullyShardedDataParallel.state_dict_type(self.live, StateDictType.SHARDED_STATE_DICT):
                yield

    @cached_property
    def _raw(self) -> Any:
        with self.sharded_state_dicts():
            return self.live.state_dict()

    @cached_property
    def _names(self) -> dict[str, str]:
        return {raw: self.clean(raw) for raw in self._raw}

    @cached_property
    def current(self) -> Any:
        entries: Any = OrderedDict((self._names[raw], value) for raw, value in self._raw.items())
        entries._metadata = getattr(self._raw, "_metadata", {})
        entries.update(self._zero_3_partitions)
        return entries

    @cached_property
    def named_parameters(self) -> dict[str, torch.Tensor]:
        assert self._raw is not None  # FSDP2 puts its sharded parameters back for a state dict
        return {self.clean(name): each for name, each in self.live.named_parameters(remove_duplicate=False)}

    @cached_property
    def _buffers(self) -> set[str]:
        return {self.clean(name) for name, _ in self.live.named_buffers(remove_duplicate=False)}

    @cached_property
    def _zero_3_partitions(self) -> dict[str, torch.Tensor]:
        """Under DeepSpeed's ZeRO-3 a parameter is empty, and this rank's part of it lies beside it."""
        parameters: dict[str, Any] = self.named_parameters if "deepspeed" in sys.modules else {}
        return {name: each.ds_tensor for name, each in parameters.items() if hasattr(each, "ds_tensor")}

    @cached_property
    def parameter_names(self) -> set[str]:
        # By exclusion, since FSDP1 hides its parameters in a flat one.
        return {name for name in self.current if name not in self._buffers and not _is_extra_state(name)}

    def parameters(self) -> Iterator[torch.Tensor]:
        yield from filter(tensors.has_shape, (self.current[name] for name in self.parameter_names))
        yield from self.named_parameters.values()

    def labelled(self) -> dict[str, torch.Tensor]:
        return self.named_parameters

    def unlisted(self, trained: Container[int] | None) -> dict[str, torch.Tensor]:
        """The trained parameters whose names its state dict lacks. `trained` has their ids, if those are known."""
        return {
            name: each
            for name, each in self.named_parameters.items()
            if name not in self.current and (each.requires_grad if trained is None else id(each) in trained)
        }

    @property
    def unwrapped(self) -> torch.nn.Module:
        module: torch.nn.Module = self.live
        while inner := next((each for each in ("module", "_orig_mod") if _hides(module, each)), None):
            module = _children(module)[inner]
        return module

    def is_trained(self, name: str) -> bool:
        is_frozen = name in self.named_parameters and not self.named_parameters[name].requires_grad
        return tensors.has_shape(self.current[name]) and not is_frozen

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "flat": bool(self._zero_3_partitions)}

    def clean(self, name: str) -> str:
        may_be_wrapped = "module" in name or "_orig_mod" in name
        return ".".join(self._walk(name)[0]) if may_be_wrapped else name

    @cached_property
    def _walked(self) -> dict[str, tuple[tuple[str, ...], Any]]:
        return {}

    def _walk(self, name: str) -> tuple[tuple[str, ...], Any]:
        """The words of `name` that stay, and the module that it leads to."""
        if name not in self._walked:
            prefix, dot, word = name.rpartition(".")
            kept, module = self._walk(prefix) if dot else ((), self.live)
            while inner := next(filter(_children(module).__contains__, _SILENT_WRAPPERS), None):
                module = module._modules[inner]
            if word not in _SILENT_WRAPPERS:
                if not _hides(module, word):
                    kept += (word,)
                module = _children(module).get(word)
            self._walked[name] = kept, module
        return self._walked[name]

    def choose(self, source: Source) -> Any:
        if self._zero_3_partitions and source.resized:
            raise self.refuse(
                f"is split by DeepSpeed's ZeRO-3, so it needs the {source.saved_ranks} ranks that saved it"
            )
        self.check()
        return super().choose(source)

    def check(self) -> None:
        parameters = self.live.parameters() if "deepspeed" in sys.modules else ()
        if not self.state.has_deepspeed and any(hasattr(each, "ds_tensor") for each in parameters):
            raise self.refuse("is split by DeepSpeed's ZeRO-3. Put the engine in `state` in its place")

    def has_fixed_shape(self, name: str) -> bool:
        if name not in self._buffers:
            return name in self.parameter_names
        # Quantisation observers, for one, begin with placeholders and resize them on loading.
        live = self.current[name]
        return live.numel() > 1 or tensors.identity(live) not in self._resizable

    @cached_property
    def _resizable(self) -> set[Any]:
        owners = filter(_loads_in_its_own_way, self.live.modules())
        return {tensors.identity(each) for owner in owners for each in owner.buffers(False)}

    def existing(self, inner: Path) -> Any:
        return None if _is_extra_state(inner[0]) else super().existing(inner)

    def load(self, saved: Any) -> None:
        entries: Any = OrderedDict(
            (raw, saved[name]) for raw, name in self._names.items() if name not in self._zero_3_partitions
        )
        entries._metadata = getattr(self._raw, "_metadata", {})
        self._untie_buffers(saved)
        with self.sharded_state_dicts(), torch.no_grad():
            if self._zero_3_partitions:  # they were read in place
                self.live.load_state_dict(entries, strict=False)
            else:
                load_state_dict(self.live, entries)
        if not self.state.has_deepspeed:  # the next step would bring the engine's master weights back
            for parameter in self.named_parameters.values():
                if getattr(parameter, "_hp_mapping", None) is not None:
                    parameter.set_full_hp_param(parameter.detach().float())  # type: ignore[attr-defined]

    def _untie_buffers(self, saved: dict[str, Any]) -> None:
        """Buffers that begin as one tensor may have gone their own ways since."""
        seen = set()
        for prefix, module in self.live.named_modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                value = saved.get(key := self.clean(f"{prefix}.{name}".lstrip(".")))
                identity = tensors.identity(buffer)
                is_shared = identity in seen or (*self.path, key) in self.state.displaced
                if is_shared and tensors.has_shape(value) and tensors.identity(value) != identity:
                    module._buffers[name] = value
                seen.add(identity)


def load_state_dict(model: torch.nn.Module, entries: Any) -> None:
    """torch's own, in linear time. That one looks through all of a module's entries for each of its children."""
    if getattr(model.load_state_dict, "__func__", None) is not torch.nn.Module.load_state_dict:
        model.load_state_dict(entries)
        return
    keys, errors = _IncompatibleKeys([], []), list[str]()

    def load(module: torch.nn.Module, own: dict[str, Any], prefix: str) -> None:
        module._load_from_state_dict(own, prefix, entries._metadata.get(prefix[:-1], {}), True, *keys, errors)
        by_child: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in own.items():  # which that call may have changed
            if key.startswith(prefix) and (end := key.find(".", len(prefix))) >= 0:
                by_child[key[len(prefix) : end]][key] = value
        for name, child in module._modules.items():
            if child is not None:
                load(child, by_child[name], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, keys)

    load(model, entries, "")
    if errors or any(keys):
        raise CheckpointError(f"{type(model).__name__} did not take its entries: {' '.join(errors) or keys}")


def is_fsdp_1(module: Any) -> bool:
    return is_a(module, "torch.", "FullyShardedDataParallel")


def _children(module: Any) -> dict[str, Any]:
    return getattr(module, "_modules", {})


def _hides(module: Any, child: str) -> bool:
    if child == "module":
        is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
        return is_ddp or is_a(module, "deepspeed.", "DeepSpeedEngine")
    return child == "_orig_mod" and is_a(module, "torch.", "OptimizedModule")


def _is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2].startswith("_extra_state")


def _loads_in_its_own_way(module: torch.nn.Module) -> bool:
    return type(module)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
