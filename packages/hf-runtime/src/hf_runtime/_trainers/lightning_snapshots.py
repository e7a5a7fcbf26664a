"""What a snapshot holds under Lightning: the module, its optimisers, and the rest of a checkpoint as the note."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from hf_runtime._checkpoint import tensors
from hf_runtime._trainers.hooks import around
from hf_runtime._trainers.lightning_checkpoints import KEY
from hf_runtime._trainers.lightning_files import outline
from hf_runtime._trainers.snapshots import Snapshots


def check(trainer: Any) -> None:
    if any(cls.__name__ == "DeepSpeedStrategy" for cls in type(trainer.strategy).__mro__):
        raise ValueError("`snapshot_every` does not work with DeepSpeed under Lightning. Leave it out.")
    if "://" in str(trainer.default_root_dir):
        raise ValueError("`snapshot_every` needs a `default_root_dir` on a file system that all nodes share.")


class LightningSnapshots:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.store: Snapshots | None = None
        self.is_taking = self._is_beginning = False
        self._offered: list[str | None] = []
        self._step: int | None = None
        around(trainer._checkpoint_connector, "resume_start", self._choose)
        around(trainer._checkpoint_connector, "restore_training_state", self._load)
        around(trainer._checkpoint_connector, "_get_lightning_module_state_dict", self._weights_to_dump)
        around(trainer.strategy, "optimizer_state", self._optimizer_to_dump)

    def begin(self, every: int, offered: list[str | None]) -> None:
        """Call as a fit is set up. `offered` holds what `attach` returned, if it was called for this fit."""
        self.store = Snapshots(self._trainer.default_root_dir, every)
        self._offered, self._is_beginning = offered, True

    def take(self) -> None:
        assert self.store is not None
        self.is_taking = True
        try:
            checkpoint = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        finally:
            self.is_taking = False
        checkpoint["optimizer_states"] = []
        names = {
            tensors.identity(each): name for name, each in self._weights().items() if torch.is_tensor(each)
        }

        class Pickler(pickle.Pickler):
            """Hooks may have moved the weights to other keys. Wherever they are, only their names are stored."""

            def persistent_id(self, value: Any) -> str | None:
                return names.get(tensors.identity(value)) if isinstance(value, torch.Tensor) else None

        Pickler(note := io.BytesIO()).dump(checkpoint)
        self.store.take(self._trainer.global_step, self._live(), note.getvalue())

    def _weights(self) -> dict[str, Any]:
        """A sharded strategy would gather them, and never looks for them in the checkpoint."""
        is_sharded = self._trainer.strategy.restore_checkpoint_after_setup
        return {} if is_sharded else self._trainer.lightning_module.state_dict()

    def _weights_to_dump(self, original: Any) -> Any:
        return self._weights() if self.is_taking else original()

    def _optimizer_to_dump(self, original: Any, optimizer: Any) -> Any:
        return {} if self.is_taking else original(optimizer)

    def _live(self) -> dict[str, Any]:
        return {"model": self._trainer.strategy.model, "optimizers": list(self._trainer.optimizers)}

    def _choose(self, original: Any, path: Any = None, *args: Any, **kwargs: Any) -> None:
        if self._is_beginning and self.store:  # the tuner restores too, later on
            self._is_beginning = False
            is_offered = (path and str(path)) in self._offered
            if is_offered and (newest := self.store.newest()):
                checkpoint = self._unpickle(newest[1])
                if not path or _order(checkpoint) >= _order(outline(Path(path)) or {}):
                    checkpoint[KEY]["ranks"] *= checkpoint[KEY].pop("world_size")
                    connector, self._step = self._trainer._checkpoint_connector, newest[0]
                    connector._ckpt_path, connector._loaded_checkpoint = str(self.store.directory), checkpoint
                    return
            self.store.pass_over(is_outdated=is_offered)
        original(path, *args, **kwargs)

    def _unpickle(self, note: bytes) -> Any:
        weights = self._weights()

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> Any:
                return weights.get(name)

        return Unpickler(io.BytesIO(note)).load()

    def _load(self, original: Any) -> None:
        step, self._step = self._step, None
        if step is not None and self.store:
            self.store.load(step, self._live())
        original()


def _order(checkpoint: dict[str, Any]) -> tuple[float, int]:
    """The run that began last comes first, as among files."""
    return checkpoint.get(KEY, {}).get("began_at", 0), checkpoint.get("global_step", 0)
