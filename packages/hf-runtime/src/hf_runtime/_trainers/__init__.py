"""One line for users of the `transformers` Trainer and of Lightning."""

from typing import Any


def attach(trainer: Any) -> str | None:
    """Adds a callback that saves and suspends on a notice. Returns the checkpoint to resume from, if any.

    `trainer.train(resume_from_checkpoint=hf_runtime.attach(trainer))` for `transformers`, and
    `trainer.fit(model, ckpt_path=hf_runtime.attach(trainer))` for Lightning.
    """
    packages = {
        cls.__module__.partition(".")[0] for cls in type(trainer).__mro__ if cls.__name__ == "Trainer"
    }
    if "transformers" in packages:
        from . import for_transformers

        return for_transformers.attach(trainer)
    if packages & {"lightning", "pytorch_lightning"}:
        from . import for_lightning

        return for_lightning.attach(
            trainer, "lightning.pytorch" if "lightning" in packages else "pytorch_lightning"
        )
    raise TypeError(f"Pass a Trainer of transformers or Lightning, not a {type(trainer).__name__}.")
