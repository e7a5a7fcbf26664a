"""A Lightning script, with faults. Its arguments are the checkpoint to resume from, if any."""

import os
import sys

import faults
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))

    def validation_step(self, batch):
        return (self.layers(batch)[:, 0] - batch.sum(1)).square().mean()

    def training_step(self, batch):
        faults.working_on(self.global_step + 1)
        return self.validation_step(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
samples, model = torch.randn(40, 4), Model()
loaders = [torch.utils.data.DataLoader(samples, batch_size=4, shuffle=shuffles) for shuffles in (True, False)]
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ["WORLD_SIZE"]),
    max_steps=12,
    default_root_dir="out",
    logger=False,
    enable_progress_bar=False,
    callbacks=[ModelCheckpoint("out", "{step}", every_n_train_steps=5, save_top_k=-1)],
)
trainer.fit(model, *loaders, ckpt_path=next(iter(sys.argv[1:]), None))
faults.ends_with(model.parameters())
