"""What a snapshot of the `transformers` Trainer holds."""

import dataclasses
import json
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState

from hf_runtime._trainers.resume import Resume
from hf_runtime._trainers.snapshots import SnapshotStore
from hf_runtime._trainers.transformers import trained_weights
from hf_runtime._trainers.transformers.checkpoints import STATE_FILE


class TrainerSnapshots:
    def __init__(
        self, trainer: Any, store: SnapshotStore, resume: Resume, newest: tuple[int, bytes] | None
    ) -> None:
        self._trainer, self._resume, self.store = trainer, resume, store
        self._newest = newest if newest and newest[0] >= resume.offered_step else None
        self._is_first_run = True
        self.chosen: dict[str, Any] | None = None
        """The note of the snapshot that this run resumes from."""

    def replaces(self, checkpoint: str | None) -> bool:
        return self._newest is not None and self._is_offered(checkpoint)

    def _is_offered(self, checkpoint: str | None) -> bool:
        return self._is_first_run and self._resume.is_own_course(checkpoint)

    def choose(self, checkpoint: str | None) -> str | None:
        """What the training loop is to take for its checkpoint."""
        self.chosen = pickle.loads(self._newest[1]) if self._newest and self.replaces(checkpoint) else None
        if self.chosen is None:
            if self._newest and self._is_first_run:
                self._resume.drops_snapshot(self._newest[0])
            self.store.pass_over(is_outdated=self._is_offered(checkpoint))
        elif not trained_weights.is_sharded(self._trainer):
            # From a file too, the weights are there before the loader and the optimiser are made.
            self.store.load_part({"model": self._trainer.model})
        self._is_first_run = False
        return str(self.store.directory) if self.chosen else checkpoint

    @contextmanager
    def state_folder(self) -> Iterator[str]:
        """The Trainer reads its counters only from a file."""
        assert self.chosen is not None
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, STATE_FILE).write_text(self.chosen["state"], encoding="utf-8")
            yield folder

    def load(self) -> None:
        assert self.chosen is not None
        self.store.load(self._trainer.state.global_step, self._live())
        ranks = self.chosen["note"]["layout"][0]
        self._trainer.current_flos = self.chosen["current_flos"] * ranks / self._trainer.args.world_size
        self._trainer.store_flos()

    def live_state(self, note: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
        trainer, state = self._trainer, self._trainer.state
        callbacks: dict[str, list[Any]] = {}
        for callback in (*trainer.callback_handler.callbacks, trainer.control):
            if isinstance(callback, ExportableState):
                callbacks.setdefault(type(callback).__name__, []).append(callback.state())
        fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
        fields["stateful_callbacks"] = {name: own if own[1:] else own[0] for name, own in callbacks.items()}
        # A save would add the count of operations up over the ranks, which is a wait for them.
        whole = {"state": json.dumps(fields), "current_flos": trainer.current_flos, "note": note}
        return self._live(), pickle.dumps(whole)

    def _live(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "model": trainer.model_wrapped,
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),  # Accelerate wraps it
            "scheduler": trainer.lr_scheduler,
            "scaler": getattr(trainer.accelerator, "scaler", None),
        }
