"""One line for users of the `transformers` Trainer, Lightning and Accelerate."""

from typing import Any

from hf_runtime._errors import as_integer


def attach(trainer: Any, *, snapshot_every: int | None = None, exact: bool = True) -> str | None:
    """Makes `trainer` save and suspend on a notice. Returns the checkpoint to resume from, if any.

    `trainer.train(resume_from_checkpoint=hf_runtime.attach(trainer))` for `transformers`, and
    `trainer.fit(model, ckpt_path=hf_runtime.attach(trainer))` for Lightning. For an `Accelerator`, call it
    after `prepare`, and pass a path that it returns to `load_state`.

    With `snapshot_every`, a Trainer also takes a snapshot in memory after that many steps. Given what this
    returns, it then resumes from its last snapshot, unless the checkpoint is newer.

    A new job whose resume would skip or repeat samples, or lose state, gets a `ValueError`. `exact=False`
    accepts that loss, with a warning.
    """
    if snapshot_every is not None and as_integer(snapshot_every, "`snapshot_every`") < 1:
        raise ValueError(f"`snapshot_every` must be a number of steps from 1 up, not {snapshot_every}.")
    kinds = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(trainer).__mro__}
    if ("transformers", "Trainer") in kinds:
        from hf_runtime._trainers.transformers import callback

        return callback.attach(trainer, snapshot_every, exact)
    if ("accelerate", "Accelerator") in kinds:
        from hf_runtime._trainers.accelerate import loop

        if snapshot_every is not None:
            raise ValueError(
                "`snapshot_every` is for the Trainers of transformers and Lightning. In a loop of your own, "
                "call `Checkpointer.snapshot`."
            )
        return loop.attach(trainer, exact)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if (package.partition(".")[0], "Trainer") in kinds:
            from hf_runtime._trainers.lightning import callback

            return callback.attach(trainer, package, snapshot_every, exact)
    raise TypeError(
        f"Pass a Trainer of transformers or Lightning, or an Accelerator, not a {type(trainer).__name__}."
    )
