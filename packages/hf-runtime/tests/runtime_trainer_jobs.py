"""Runs a tiny job of the trainer NAME whole, interrupted and resumed: NAME FOLDER PORT PORT PORT.

Each run is a fork, since importing a trainer takes longer than the job.
"""

import importlib
import multiprocessing
import os
import signal
import sys

import torch

import hf_runtime

name, base, *ports = sys.argv[1:]
ranks = int(os.environ.get("WORLD_SIZE", 1))
is_last_rank = int(os.environ.get("RANK", 0)) == ranks - 1
torch.manual_seed(0)
layer = torch.nn.Linear(4, 1)


def loss_in(step, batch):
    if step == notice_step and is_last_rank:
        signal.raise_signal(signal.SIGTERM)
    return (layer(batch) - 3).square().mean()


def with_transformers():
    import transformers

    class Model(torch.nn.Sequential):
        def forward(self, x):
            return {"loss": loss_in(trainer.state.global_step + 1, x)}

    arguments = transformers.TrainingArguments(
        folder, max_steps=8, per_device_train_batch_size=2, save_strategy="no", use_cpu=True, report_to=[]
    )
    trainer = transformers.Trainer(
        Model(layer), arguments, train_dataset=[{"x": x} for x in torch.randn(64, 4)]
    )
    trainer.train(resume_from_checkpoint=hf_runtime.attach(trainer))


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def training_step(self, batch):
            return loss_in(self.global_step + 1, batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        default_root_dir=folder,
        max_steps=8,
        accumulate_grad_batches=2,
        accelerator="cpu",
        devices=ranks,
        **quiet,
    )
    # Equal batches, because Lightning starts a plain loader again from its first.
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(64, 4)), ckpt_path=hf_runtime.attach(trainer))


def train():
    {"transformers": with_transformers, "lightning": with_lightning}[name]()
    print("\nRESULT", layer.weight.tolist(), flush=True)


assert importlib.import_module(name).Trainer
# The third run would meet the notice again if it started from zero.
for (part, notice_step), port in zip([("whole", 0), ("cut", 3), ("cut", 3)], ports, strict=True):  # noqa: B007
    folder = os.path.join(base, part)
    if ranks > 1:
        os.environ["MASTER_PORT"] = port
    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    process.join()
    print("\nRESULT", process.exitcode, flush=True)
