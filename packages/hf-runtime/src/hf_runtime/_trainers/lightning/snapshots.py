"""What a snapshot holds under Lightning: a whole checkpoint, as its large tensors and a note with the rest.

Where Lightning would gather them from the ranks, the module and its optimisers are saved and loaded in place.
"""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from hf_runtime._checkpoint import tensors
from hf_runtime._trainers import weights
from hf_runtime._trainers.lightning.checkpoints import KEY
from hf_runtime._trainers.lightning.outline import outline
from hf_runtime._trainers.patch import around
from hf_runtime._trainers.resume import Resume
from hf_runtime._trainers.snapshots import SnapshotStore


class LightningSnapshots:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.store: SnapshotStore | None = None
        self.is_taking = self.has_resumed = self._is_beginning = False
        self._owed_step: int | None = None
        around(trainer._checkpoint_connector, "resume_start", self._choose)
        around(trainer._checkpoint_connector, "restore_training_state", self._load_in_place)
        around(trainer._checkpoint_connector, "_get_lightning_module_state_dict", self._weights_to_dump)
        around(trainer.strategy, "optimizer_state", self._optimizer_to_dump)

    def begin(self, store: SnapshotStore, resume: Resume, is_first_fit: bool) -> None:
        """Call as a fit is set up."""
        self.store, self._resume, self._is_first_fit = store, resume, is_first_fit
        self._is_beginning, self.has_resumed = True, False

    @property
    def _is_sharded(self) -> bool:
        return bool(self._trainer.strategy.restore_checkpoint_after_setup)

    @property
    def _is_in_place(self) -> bool:
        return self._is_sharded or any(
            hasattr(each, "consolidate_state_dict") for each in self._trainer.optimizers
        )

    def live_state(self) -> tuple[dict[str, Any], bytes]:
        self.is_taking = True
        try:
            checkpoint = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        finally:
            self.is_taking = False
        if self._is_in_place:
            checkpoint["optimizer_states"] = []
        large = self._weights() if self._is_in_place else self._large_tensors()
        names = {tensors.identity(each): name for name, each in large.items() if torch.is_tensor(each)}
        is_in_place, used = self._is_in_place, {}

        class Pickler(pickle.Pickler):
            """Hooks may have moved the tensors to other keys. Wherever they are, only their names are stored."""

            def persistent_id(self, value: Any) -> Any:
                name = names.get(tensors.identity(value)) if isinstance(value, torch.Tensor) else None
                if name is None or is_in_place:
                    return name
                used[name] = large[name]
                return name, tuple(value.shape), value.dtype

        Pickler(note := io.BytesIO()).dump(checkpoint)
        return self._live() if is_in_place else {"tensors": used}, note.getvalue()

    def _large_tensors(self) -> dict[str, torch.Tensor]:
        """By names that all ranks share. Floating-point buffers stay in the note, since the ranks' may differ."""
        module = self._trainer.lightning_module
        found = {f"model.{name}": each for name, each in module.named_parameters()}
        found |= {
            f"model.{name}": each for name, each in module.named_buffers() if not each.is_floating_point()
        }
        for number, optimizer in enumerate(self._trainer.optimizers):
            for index, parameter in enumerate(weights.parameters([optimizer])):
                state = optimizer.state.get(parameter, {})
                found |= {f"optimizer.{number}.{index}.{key}": each for key, each in state.items()}
        plain = (torch.Tensor, torch.nn.Parameter)
        return {
            name: each
            for name, each in found.items()
            if type(each) in plain and each.layout == torch.strided and not each.is_meta
        }

    def _weights(self) -> dict[str, Any]:
        """A sharded strategy would gather them, and never looks for them in the checkpoint."""
        return {} if self._is_sharded else self._trainer.lightning_module.state_dict()

    def _weights_to_dump(self, original: Any) -> Any:
        return self._weights() if self.is_taking and self._is_in_place else original()

    def _optimizer_to_dump(self, original: Any, optimizer: Any) -> Any:
        return {} if self.is_taking and self._is_in_place else original(optimizer)

    def _live(self) -> dict[str, Any]:
        return {"model": self._trainer.strategy.model, "optimizers": list(self._trainer.optimizers)}

    def _choose(self, original: Any, path: Any = None, *args: Any, **kwargs: Any) -> None:
        if self._is_beginning and self.store:  # the tuner restores too, later on
            self._is_beginning = False
            is_offered = self._is_first_fit and self._resume.is_own_course(path)
            if self._is_first_fit and (newest := self.store.newest(has_checkpoint=bool(path))):
                checkpoint, empty = self._unpickle(newest[1])
                if is_offered and (not path or _order(checkpoint) >= _order(outline(Path(path)) or {})):
                    self._resume_from(newest[0], checkpoint, empty)
                    return
                if not is_offered:
                    self._resume.drops_snapshot(newest[0])
            if is_offered:
                self._resume.without_snapshot(takes_snapshots=True)
            self.store.pass_over(is_outdated=is_offered)
        original(path, *args, **kwargs)

    def _unpickle(self, note: bytes) -> tuple[Any, dict[str, torch.Tensor]]:
        """The checkpoint, and those of its tensors that have yet to be filled."""
        live, empty = self._weights(), dict[str, torch.Tensor]()

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, stored: Any) -> Any:
                if isinstance(stored, str):
                    return live.get(stored)
                name, shape, dtype = stored
                return empty.setdefault(name, torch.empty(shape, dtype=dtype, device="cpu"))

        return Unpickler(io.BytesIO(note)).load(), empty

    def _resume_from(self, step: int, checkpoint: dict[str, Any], empty: dict[str, torch.Tensor]) -> None:
        assert self.store is not None
        if self._is_sharded:  # as from a file, which such a strategy loads before any hook
            self.store.load(step, self._live())
            for key in ("state_dict", "optimizer_states"):
                checkpoint.pop(key, None)
        elif checkpoint["optimizer_states"] or empty:
            self.store.load(step, {"tensors": dict(empty)})
        else:
            self.store.load_part({"model": self._trainer.lightning_module})
            self._owed_step = step
        checkpoint[KEY]["ranks"] *= checkpoint[KEY].pop("world_size")
        connector, self.has_resumed = self._trainer._checkpoint_connector, True
        connector._ckpt_path, connector._loaded_checkpoint = str(self.store.directory), checkpoint

    def _load_in_place(self, original: Any) -> None:
        step, self._owed_step = self._owed_step, None
        if step is not None and self.store:
            self.store.load(step, self._live())
        original()


def _order(checkpoint: dict[str, Any]) -> tuple[float, int]:
    """The run that began last comes first, as among files."""
    return checkpoint.get(KEY, {}).get("began_at", 0), checkpoint.get("global_step", 0)
