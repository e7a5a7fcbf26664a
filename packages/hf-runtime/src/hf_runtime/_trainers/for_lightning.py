"""The callback for Lightning, under either of its package names."""

import functools
import importlib
import logging
import signal
import time
from pathlib import Path
from typing import Any

from hf_runtime._api.suspend import go_suspend, should_suspend
from hf_runtime._checkpoint import progress
from hf_runtime._files import sync
from hf_runtime._notice import watchers
from hf_runtime._notice.listener import listener
from hf_runtime._peers.tree import distributed
from hf_runtime._trainers import lightning_snapshots, notes, resume
from hf_runtime._trainers.hooks import around
from hf_runtime._trainers.lightning_checkpoints import KEY, SUSPENDED, newest_whole, root_of
from hf_runtime._trainers.lightning_loops import Loops

_log = logging.getLogger("hf_runtime")
_SAVER_STATE = ("_last_global_step_saved", "_defer_save_until_validation")


def attach(trainer: Any, package: str, snapshot_every: int | None) -> str | None:
    if snapshot_every:
        lightning_snapshots.check(trainer)
    if not any(isinstance(callback, _SuspendHooks) for callback in trainer.callbacks):
        hooks = _callback(package)
        hooks.known = {
            saver.state_key: getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks
        }
        trainer.callbacks.append(hooks)
    if any(getattr(saver, "save_weights_only", False) for saver in trainer.checkpoint_callbacks):
        _log.warning(
            "A `ModelCheckpoint` has `save_weights_only`, so no run can resume from its files. To survive a "
            "crash, turn that off or add a second `ModelCheckpoint`."
        )
    places = [
        trainer.default_root_dir,
        *(getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks),
    ]
    for place in dict.fromkeys(str(place) for place in places if "://" in str(place)):
        _log.warning(
            "`attach` cannot resume from %s. Use a folder on a file system that all nodes share.", place
        )
    path = newest_whole(trainer)
    hooks = next(callback for callback in trainer.callbacks if isinstance(callback, _SuspendHooks))
    hooks.snapshot_every, hooks.offered = snapshot_every, [path]
    return path


def _callback(package: str) -> Any:
    # Lightning pickles callbacks for `ddp_spawn`, and a class made here has no name to import.
    kept = ("known", "snapshot_every", "offered")
    members = {
        "__reduce__": lambda self: (_callback, (package,), {name: getattr(self, name) for name in kept})
    }
    return type("SuspendCallback", (_SuspendHooks, importlib.import_module(package).Callback), members)()


class _SuspendHooks:
    known: dict[str, Any]  # each `ModelCheckpoint` that `attach` saw, and the folder that it was given
    snapshot_every: int | None
    offered: list[str | None]  # what `attach` returned, until a fit begins
    _snapshots: lightning_snapshots.LightningSnapshots | None = None
    _loops: Loops | None = None
    _is_fitting = False
    _sanity_steps = 0
    _told_step = 0

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self._is_fitting = stage == "fit"
        if self._is_fitting:
            listener().start()
            self._handler = signal.getsignal(signal.SIGTERM)
            self._began_at = time.time()
            if self._loops is None:
                self._loops = Loops(trainer, lambda: self._poll(trainer))
                _show_phases(trainer)
            if self.snapshot_every:
                self._snapshots = self._snapshots or lightning_snapshots.LightningSnapshots(trainer)
                self._snapshots.begin(self.snapshot_every, self.offered)
            self.offered = []

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if listener().backend.takes_signals:
            # Lightning has added a handler since, which would end each rank at once and unsaved.
            signal.signal(signal.SIGTERM, self._handler)
        self._told_step = trainer.global_step
        progress.restored(trainer.global_step or None, first_rank=trainer.is_global_zero)
        if any(saver.state_key not in self.known for saver in trainer.checkpoint_callbacks):
            _log.warning(
                "A `ModelCheckpoint` was added after `attach`, which may not find its files after a crash. "
                "Give it to the Trainer instead."
            )

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step != self._told_step:  # it stands still while gradients accumulate
            self._told_step = trainer.global_step
            watchers.reached(trainer.global_step)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        if self._sanity_steps:
            trainer.num_sanity_val_steps, self._sanity_steps = self._sanity_steps, 0  # for a later `fit`

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        if self._loops is not None:
            self._loops.has_validated = True

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._loops is None or not self._is_fitting:
            return
        point = self._loops.point()
        checkpoint[KEY] = {
            "version": notes.VERSION,
            "root": root_of(trainer),
            "began_at": self._began_at,
            "batches": trainer.fit_loop.epoch_loop.batch_progress.total.processed,
            "point": point,
            "ranks": [],
            "savers": {
                saver.state_key: {name: getattr(saver, name) for name in _SAVER_STATE if hasattr(saver, name)}
                for saver in trainer.checkpoint_callbacks
            },
        }
        if self._snapshots and self._snapshots.is_taking:  # each rank keeps its own, and waits for no other
            checkpoint[KEY] |= {"ranks": [self._loops.capture()], "world_size": trainer.world_size}
        elif point:
            checkpoint[KEY]["ranks"] = _from_all_ranks(self._loops.capture())

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._loops is None or not self._is_fitting:
            return
        note = checkpoint.get(KEY)
        if note is not None:
            notes.check_version(note, trainer.ckpt_path)
            self._began_at = note["began_at"]
            if not note["batches"]:
                return  # the tuner is going back to the start
        self._continue_savers(trainer, checkpoint)
        if note is None or note["point"] is None:
            _log.warning(
                "%s was saved without `attach`, or in an unfinished step or epoch. Lightning resumes in its own way: "
                "random draws will differ, and samples and work that was due may be skipped or repeated.",
                trainer.ckpt_path,
            )
            return
        ranks = len(note["ranks"])
        if ranks != trainer.world_size:
            _log.warning(
                "%s was saved by %d rank(s), and this run has %d. Random draws will differ.",
                trainer.ckpt_path,
                ranks,
                trainer.world_size,
            )
        own = note["ranks"][trainer.global_rank % ranks]
        self._loops.expect(note["point"], own, same_ranks=ranks == trainer.world_size)
        checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)  # we load each rank's own
        self._sanity_steps, trainer.num_sanity_val_steps = trainer.num_sanity_val_steps, 0  # done already

    def _poll(self, trainer: Any) -> None:
        # The tuner takes the callbacks away for its trial steps, whose weights it will discard.
        if self not in trainer.callbacks:
            return
        store = self._snapshots.store if self._snapshots and self.snapshot_every else None
        if self._snapshots and store and store.is_due(trainer.global_step):
            with watchers.phase("snapshotting"):
                self._snapshots.take()
        if should_suspend():
            with watchers.phase("saving"):
                _save(trainer)
            if store:
                store.trainer_saved(trainer.global_step)
            go_suspend()

    def _continue_savers(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        for saver in trainer.checkpoint_callbacks:
            key = saver.state_key
            earlier = checkpoint.get("callbacks", {}).get(key, {})
            # A logger starts a new folder for each attempt, in which the best scores would be forgotten.
            folder = earlier.get("dirpath")
            if (
                folder
                and trainer.loggers
                and self.known.get(key, "") is None
                and _is_beside(Path(folder), Path(saver.dirpath))
            ):
                saver.dirpath = folder
            if KEY in checkpoint:
                vars(saver).update(checkpoint[KEY]["savers"].get(key, {}))
            made = filter(None, (earlier.get("best_model_path"), earlier.get("last_model_path")))
            if any(Path(path).resolve() == Path(trainer.ckpt_path).resolve() for path in made):
                saver._last_global_step_saved = checkpoint["global_step"]  # it notes this only after a save
                saver._defer_save_until_validation = False


def _show_phases(trainer: Any) -> None:
    def save(original: Any, *args: Any, **kwargs: Any) -> None:
        with watchers.phase("saving"):
            original(*args, **kwargs)
            if not kwargs.get("weights_only", any(args[1:2])):
                watchers.saved(trainer.global_step)

    around(trainer, "save_checkpoint", save)
    for name in ("_restore_modules_and_callbacks", "restore_training_state"):
        around(trainer._checkpoint_connector, name, functools.partial(watchers.during, "restoring"))


def _is_beside(earlier: Path, now: Path) -> bool:
    """Whether both are `VERSION/checkpoints` of one logger."""
    return earlier.resolve().parent.parent == now.resolve().parent.parent and earlier.is_dir()


def _from_all_ranks(value: Any) -> list[Any]:
    dist = distributed()
    values = [value] * (dist.get_world_size() if dist else 1)
    if dist:
        dist.all_gather_object(values, value)
    return values


def _save(trainer: Any) -> None:
    began_at = time.time()
    folder = Path(trainer.default_root_dir)
    scratch, path = folder / ".suspending.ckpt", folder / f"suspended-{trainer.global_step}.ckpt"
    if trainer.is_global_zero:
        resume.remove(scratch)
    trainer.strategy.barrier()
    trainer.save_checkpoint(scratch)  # a file, or a folder under a sharded strategy
    trainer.strategy.checkpoint_io.teardown()  # waits for a writer that works in the background
    if trainer.is_global_zero:
        for written in (scratch, *scratch.glob("**/*")):
            sync(written)
        if path.is_dir() or scratch.is_dir():
            resume.remove(path)
        scratch.replace(path)
        sync(folder)
        resume.prune(path, SUSPENDED)
    trainer.strategy.barrier()
    progress.saved(trainer.global_step, path, began_at, first_rank=trainer.is_global_zero)
