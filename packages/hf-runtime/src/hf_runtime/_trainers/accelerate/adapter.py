"""What `attach` asks of an `Accelerator`."""

from pathlib import Path
from typing import Any

from hf_runtime._checkpoint import reporting
from hf_runtime._notice.listener import start
from hf_runtime._trainers import files, order
from hf_runtime._trainers.accelerate.checkpoints import AUTOMATIC, search
from hf_runtime._trainers.accelerate.loop import Loop
from hf_runtime._trainers.base import Adapter, StepBoundary
from hf_runtime._trainers.resume import Search


class TrainerAdapter(Adapter):
    def checkpoints(self) -> Search:
        _check_settings(self.trainer)
        return search(self.trainer)

    def install(self, boundary: StepBoundary) -> None:
        accelerator, project = self.trainer, self.trainer.project_configuration
        if files.is_url(accelerator.project_dir):
            boundary.resume.refuse(
                f"Accelerate cannot save to a URL, and would take {accelerator.project_dir} for a folder on each node",
                "Make `project_dir` a folder on a file system that all nodes share, or use `Checkpointer`",
            )
        order.check(accelerator._dataloaders, boundary.resume.refuse)
        loop = getattr(accelerator, "_hf_runtime_loop", None) or Loop(accelerator, boundary)
        self._loop = accelerator._hf_runtime_loop = loop
        loop.boundary, loop.resume = boundary, boundary.resume
        if project.automatic_checkpoint_naming:
            # Accelerate counts from 0 in each attempt, and refuses a name that exists.
            used = files.numbered(Path(accelerator.project_dir, "checkpoints"), AUTOMATIC).values()
            project.iteration = max([project.iteration, *(number + 1 for number in used)])
        start()
        if boundary.resume.offered is None:
            reporting.restored(None, first_rank=accelerator.is_main_process)

    def save(self) -> None:
        self._loop.save_to_suspend()


def _check_settings(accelerator: Any) -> None:
    project = accelerator.project_configuration
    if accelerator.project_dir is None:
        raise ValueError("Checkpoints need a folder: pass `project_dir` to the Accelerator.")
    if not accelerator._optimizers:
        raise ValueError("Call `attach` after `accelerator.prepare` has had the model and the optimiser.")
    if project.save_on_each_node:
        raise ValueError(
            "With `save_on_each_node`, nodes could resume from different steps. Turn it off, and put "
            "`project_dir` on a file system that all nodes share."
        )
    if project.automatic_checkpoint_naming and project.total_limit is not None and project.total_limit < 2:
        raise ValueError(
            "Accelerate deletes old checkpoints before it saves, so a kill could leave none. "
            "Set `total_limit` to 2 or more."
        )
