"""Every trained weight, also those that the Trainer leaves out of its checkpoint or fails to find in it."""

import contextlib
import copy
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.trainer_utils import _is_peft_model

from hf_runtime._errors import CheckpointError
from hf_runtime._trainers import weights
from hf_runtime._trainers.patch import around
from hf_runtime._trainers.resume import Resume

_REST = "hf_runtime_weights.pt"
_ADAPTER = "adapter_model.safetensors"
_COMPILED = "_orig_mod."


def is_sharded(trainer: Any) -> bool:
    flags = ("is_deepspeed_enabled", "is_fsdp_enabled", "is_distributed_loading_by_transformers")
    return any(getattr(trainer, flag, False) for flag in flags)


def check(trainer: Any, resume: Resume) -> None:
    """DeepSpeed saves whatever is trained. Other sharded models cannot be saved by the first rank alone."""
    if is_sharded(trainer) and not trainer.is_deepspeed_enabled:
        adapters = set(getattr(trainer.model, "peft_config", ()))
        beside = [
            name for name in weights.trained([trainer.model], []) if not adapters & set(name.split("."))
        ]
        if adapters and beside:
            resume.refuse(
                f"The checkpoint of a sharded PEFT model holds only the adapter, so a resume loses `{beside[0]}`",
                "List its module in the adapter's `modules_to_save`",
            )


def lacks_its_adapter(folder: Path) -> bool:
    path = folder / _ADAPTER
    return path.exists() and not (folder / _REST).exists() and not load_file(path)


class Weights:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loading: str | None = None
        self._restored: set[str] = set()  # they may be frozen by now, and must still be saved
        self.saves_into: Path | None = None
        around(trainer, "save_model", self._save)
        around(trainer, "_load_from_checkpoint", self._load)
        around(trainer, "_load_best_model", self._load_best)
        around(trainer, "_issue_warnings_after_load", self._check_loaded)

    @property
    def _model(self) -> Any:
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    @contextlib.contextmanager
    def _adapter_shown(self) -> Iterator[None]:
        """The Trainer does not see that a compiled model has an adapter, and would save an empty one."""
        trainer, given = self._trainer, self._trainer.model
        if not is_sharded(trainer) and _is_peft_model(self._model):
            trainer.model = self._model
        try:
            yield
        finally:
            trainer.model = given

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, folder = self._trainer, self.saves_into
        with self._adapter_shown():
            result = original(*args, **kwargs)
        if folder is not None and trainer.args.should_save and not is_sharded(trainer):
            (folder / _REST).unlink(missing_ok=True)
            if rest := self._left_out(folder):
                torch.save(rest, folder / _REST)
        return result

    def _left_out(self, folder: Path) -> dict[str, torch.Tensor]:
        """What training changes, and the model's files in `folder` lack. An adapter's file is none of those."""
        model = self._model
        stored = {_plain(name): each.numel() for name, each in _stored_in(folder).items()}
        own = _tensors(model)
        found = {id(own[name]) for name in stored if name in own}  # a tied weight is saved once
        absent = {id(each): (name, each) for name, each in own.items() if id(each) not in found}
        renamed = sum(count for name, count in stored.items() if name not in own)
        if renamed >= sum(each.numel() for _, each in absent.values()):
            return {}
        changing = set(map(id, weights.trained([model], filter(None, [self._trainer.optimizer])).values()))
        # Running statistics and counts, but not the packed weights of a quantised model.
        changing |= {id(each) for each in model.buffers() if each.is_floating_point() or each.ndim < 2}
        return {
            name: each.detach().to("cpu", copy=True)
            for key, (name, each) in absent.items()
            if (key in changing or name in self._restored) and not each.is_meta
        }

    def _load(self, original: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        folder = Path(resume_from_checkpoint)
        # Of an adapter that `add_adapter` put into the model itself, the Trainer finds nothing.
        is_adapter_only = (folder / "adapter_config.json").exists() and not _is_peft_model(self._model)
        with self._loading_from(resume_from_checkpoint):
            if not (is_adapter_only and (folder / _REST).exists()):
                original(resume_from_checkpoint, *args, **kwargs)

    def _load_best(self, original: Any) -> None:
        with self._loading_from(self._trainer.state.best_model_checkpoint):
            original()

    @contextlib.contextmanager
    def _loading_from(self, folder: str) -> Iterator[None]:
        flags = [(each, each.requires_grad) for each in self._model.parameters()]
        active = list(self._model.active_adapters) if _is_peft_model(self._model) else []
        self._loading = folder
        try:
            with self._adapter_shown():
                yield
        finally:
            self._loading = None
        if is_sharded(self._trainer):
            return
        if active[1:]:
            self._model.base_model.set_adapter(active)  # the Trainer has left only the first in use
        for each, flag in flags:
            each.requires_grad = flag  # PEFT freezes all adapters but the first
        if (path := Path(folder, _ADAPTER)).exists() and _is_peft_model(self._model):
            self._load_compiled_adapter(load_file(path))
        if rest := _rest_in(folder):
            own = _tensors(self._model)
            if unfit := [name for name in rest if name not in own or own[name].shape != rest[name].shape]:
                raise CheckpointError(
                    f"{folder} has the trained weight `{unfit[0]}`, which the model has not, or in another shape. "
                    "Build the model as it was saved, or use another `output_dir`."
                )
            for name, value in rest.items():
                own[name].detach().copy_(value)
            self._restored |= set(rest)

    def _load_compiled_adapter(self, stored: dict[str, torch.Tensor]) -> None:
        """One that an earlier PEFT saved with the compiler's prefix, under which it finds nothing."""
        if any(name.startswith(_COMPILED) for name in stored):
            from peft import set_peft_model_state_dict

            plain = {name.removeprefix(_COMPILED): value for name, value in stored.items()}
            set_peft_model_state_dict(self._model, plain, self._model.active_adapters[0])

    def _check_loaded(self, original: Any, result: Any) -> None:
        folder = self._loading
        if folder is None or not result.missing_keys:
            original(result)
            return
        missing = set(map(_plain, result.missing_keys)) - set(_rest_in(folder))
        if result.unexpected_keys:
            own = _tensors(self._model)
            # The model was compiled then and is not now, or the other way round.
            for name, value in _stored_in(folder).items():
                if _plain(name) in missing and _plain(name) in own:
                    own[_plain(name)].detach().copy_(value)
                    missing.remove(_plain(name))
            _load_renamed(self._model, folder, missing)
        elif missing:
            original(result)


def _plain(name: str) -> str:
    return name.replace(_COMPILED, "")


def _tensors(model: Any) -> dict[str, torch.Tensor]:
    named = model.state_dict(keep_vars=True).items()
    found = {_plain(name): each for name, each in named if torch.is_tensor(each)}
    listed = set(map(id, found.values()))
    return found | {_plain(name): each for name, each in model.named_parameters() if id(each) not in listed}


def _stored_in(folder: Path | str) -> dict[str, torch.Tensor]:
    """The files are mapped, not read."""
    paths = Path(folder).glob("model*.safetensors")
    return {name: each for path in paths for name, each in load_file(path).items()}


def _rest_in(folder: str) -> dict[str, torch.Tensor]:
    path = Path(folder, _REST)
    return torch.load(path, "cpu", weights_only=True, mmap=True) if path.exists() else {}


def _load_renamed(model: Any, folder: str, missing: Collection[str]) -> None:
    """`save_pretrained` writes the Hub's layout, such as one tensor for each expert of a Mixtral.

    Only `from_pretrained` converts that back. `missing` names what a plain load did not find.
    """
    own = _tensors(model)
    found = {id(tensor) for name, tensor in own.items() if name not in missing}  # a tied weight is saved once
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    lost = sorted(
        name for name in missing if name in own and id(own[name]) not in found and name not in unsaved
    )
    if not lost:
        return
    refusal = (
        f"{folder} has weights under names that the model does not have, and none for {len(lost)} of the "
        f"model's, such as `{lost[0]}`. Build the model as it was saved, or use another `output_dir`."
    )
    if not hasattr(model, "from_pretrained"):
        raise CheckpointError(refusal)
    widest = max((own[name].dtype for name in lost), key=lambda kind: (kind.is_floating_point, kind.itemsize))
    saved = _stored_in(folder)
    is_compiled = any(_COMPILED in name for name in saved)
    source = {"state_dict": {_plain(name): value for name, value in saved.items()}} if is_compiled else {}
    try:
        converted, report = type(model).from_pretrained(
            None if is_compiled else folder,
            config=copy.deepcopy(model.config),
            dtype=widest,
            output_loading_info=True,
            **source,
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(refusal) from error
    stored = converted.state_dict()
    if any(name not in stored or name in report["missing_keys"] for name in lost):
        raise CheckpointError(refusal)
    for name in lost:
        own[name].detach().copy_(stored[name])
