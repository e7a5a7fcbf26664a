"""One job for all three trainers, whose data, schedule and faults a test chooses. Its journal lists each batch."""

import json
import logging
import math
import os
import random
import signal
from pathlib import Path

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import hf_runtime
from runtime_trainer_jobs import seed, weights_of, world


class Rows(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"ids": index}


class Shuffled(Sampler):
    """It has no state, and shuffles in the way that `source` names."""

    def __init__(self, count, source):
        self.count, self.source, self.generator_of_numpy, self.epoch = (
            count,
            source,
            numpy.random.default_rng(5),
            0,
        )

    def __len__(self):
        return self.count

    def __iter__(self):
        self.epoch += 1
        if self.source == "own generator":
            return iter(self.generator_of_numpy.permutation(self.count).tolist())
        source = random.Random(self.epoch) if self.source == "own epoch" else random
        return iter(source.sample(range(self.count), self.count))


class Wrapped(IterableDataset):
    def __init__(self, stream):
        self.streams = [stream]

    def __iter__(self):
        yield from self.streams[0]

    def state_dict(self):
        return self.streams[0].state_dict()

    def load_state_dict(self, state):
        self.streams[0].load_state_dict(state)


class Buffered(IterableDataset):
    """It has no state, and draws from Python's generator as it goes."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        buffer = []
        for index in range(self.count + 5):
            buffer += [{"ids": index}] * (index < self.count)
            if index >= 5:
                yield buffer.pop(random.randrange(len(buffer)))


def data_of(kind, count):
    if kind == "buffered":
        return Buffered(count)
    if not kind.endswith("stream"):
        return Rows(count)
    import datasets

    stream = datasets.Dataset.from_dict({"ids": list(range(count))}).to_iterable_dataset(num_shards=4)
    stream = stream if kind == "stream" else stream.shuffle(seed=3, buffer_size=8)
    return Wrapped(stream) if kind.startswith("wrapped") else stream


def loader_of(kind, count, batch, *, stateful=False, generator=False, **loading):
    from torchdata.stateful_dataloader import StatefulDataLoader

    if kind in ("global generator", "own generator", "own epoch"):
        loading["sampler"] = Shuffled(count, kind)
    if generator:
        loading["generator"] = torch.Generator().manual_seed(7)
    kind_of_loader = StatefulDataLoader if stateful else DataLoader
    return kind_of_loader(data_of(kind, count), batch, shuffle=kind == "shuffled", **loading)


class Run:
    """The model, and what happens at each of its batches."""

    def __init__(self, folder, notice_at=None, crash_at=None, diverges_at=None, outside=False):
        seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
        self.outside = [torch.nn.Parameter(torch.ones(1))] if outside else []
        self.signals, self.diverges_at = {notice_at: signal.SIGTERM, crash_at: signal.SIGKILL}, diverges_at
        Path(folder).mkdir(exist_ok=True)
        self.journal = Path(folder, f"batches-{world()[0]}")
        logging.basicConfig(format="%(message)s")
        logging.getLogger("hf_runtime").setLevel("INFO")

    def optimizer(self):
        return torch.optim.AdamW([*self.layers.parameters(), *self.outside], 0.05)

    def loss(self, ids, step, epoch, optimizer):
        if step in self.signals and world()[0] == world()[1] - 1:
            signal.raise_signal(self.signals.pop(step))
        entry = {"step": step, "epoch": epoch, "ids": ids.tolist(), "lr": optimizer.param_groups[0]["lr"]}
        with self.journal.open("a") as file:
            print(json.dumps(entry), file=file)
        loss = (self.layers(ids[:, None] / 10).square().mean() - sum(self.outside)).square().sum()
        return loss * (math.nan if step == self.diverges_at else 1)

    def result(self):
        return weights_of(self.layers) + [each.tolist() for each in self.outside]


def linear(optimizer, total):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 1 - count / total)


def on_transformers(
    folder, *, kind="shuffled", count=24, batch=2, accumulation=1, epochs=2, steps=-1, save_every=None, keep=None,
    loading=None, given="offered", attaching=None, settings=None, **faults,
):  # fmt: skip
    import transformers

    run, loading = Run(folder, **faults), loading or {}

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = run.layers

        def forward(self, ids):
            return {
                "loss": run.loss(
                    ids, trainer.state.global_step + 1, int(trainer.state.epoch), trainer.optimizer
                )
            }

    class Trainer(transformers.Trainer):
        def _get_train_sampler(self, *arguments):
            sampler = loader_of(kind, count, batch).sampler
            return super()._get_train_sampler(*arguments) if kind == "shuffled" else sampler

    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, report_to=[], disable_tqdm=True, learning_rate=0.05, num_train_epochs=epochs,
        max_steps=steps, per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation,
        save_strategy="steps" if save_every else "no", save_steps=save_every or 1, save_total_limit=keep,
        **{f"dataloader_{name}": value for name, value in loading.items()}, **settings or {},
    )  # fmt: skip
    optimizers = (run.optimizer() if run.outside else None, None)
    trainer = Trainer(Model(), arguments, train_dataset=data_of(kind, count), optimizers=optimizers)
    offered = hf_runtime.attach(trainer, **attaching or {})
    trainer.train(resume_from_checkpoint=offered if given == "offered" else given)
    return run.result()


def on_lightning(
    folder, *, kind="shuffled", count=24, batch=2, accumulation=1, epochs=2, steps=-1, save_every=None, keep=-1,
    loading=None, given="offered", attaching=None, settings=None, saver=None, second_loader=None, schedule=None,
    sets_epoch=False, root=None, **faults,
):  # fmt: skip
    import lightning
    import torchmetrics
    from lightning.pytorch.utilities import rank_zero_only

    run = Run(folder, **faults)
    rank_zero_only.rank = world()[0]  # read from the environment at import, before the fork
    loader = loader_of(kind, count, batch, **loading or {})

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.total = run.layers, torchmetrics.SumMetric()

        def on_train_epoch_start(self):
            if sets_epoch:
                loader.dataset.set_epoch(self.current_epoch)

        def training_step(self, batch):
            ids = torch.cat([each["ids"] for each in batch]) if second_loader else batch["ids"]
            self.total.update(ids.sum())
            self.log("total", self.total, on_step=False, on_epoch=True)
            self.log("sum", ids.sum().float(), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
            self.log("own mean", ids.float().mean(), on_step=False, on_epoch=True, batch_size=len(ids))
            return run.loss(ids, self.global_step + 1, self.current_epoch, trainer.optimizers[0])

        def validation_step(self, batch):
            pass

        def on_train_epoch_end(self):
            print(
                "sums",
                self.current_epoch,
                *(int(trainer.callback_metrics[name]) for name in ("total", "sum")),
            )

        def configure_optimizers(self):
            optimizer = run.optimizer()
            if not schedule:
                return optimizer
            total = trainer.estimated_stepping_batches
            cycle = torch.optim.lr_scheduler.OneCycleLR
            scheduler = linear(optimizer, total) if schedule == "linear" else cycle(optimizer, 0.05, total)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    saver = saver or (
        save_every and {"every_n_train_steps": save_every, "save_top_k": keep, "filename": "{step}"}
    )
    trainer = lightning.Trainer(
        default_root_dir=root or folder, accelerator="cpu", devices=world()[1], logger=False, enable_progress_bar=False,
        enable_model_summary=False, enable_checkpointing=bool(saver), max_epochs=epochs, max_steps=steps,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(**saver)] if saver else [],
        accumulate_grad_batches=accumulation, **settings or {},
    )  # fmt: skip
    offered = hf_runtime.attach(trainer, **attaching or {})
    loaders = [loader, loader_of("shuffled", second_loader, batch)] if second_loader else loader
    trainer.fit(Model(), loaders, DataLoader(Rows(2)), ckpt_path=offered if given == "offered" else given)
    return run.result()


class Counts:
    def __init__(self):
        self.steps = self.epochs = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def on_accelerate(
    folder, *, kind="shuffled", count=24, batch=2, accumulation=1, epochs=2, save_every=None, keep=None,
    loading=None, given="offered", attaching=None, settings=None, schedule=None, loop="iteration",
    save_at_batch=None, **faults,
):  # fmt: skip
    import accelerate
    from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration

    run, counts, loading = Run(folder, **faults), Counts(), dict(loading or {})
    configuration = {"use_stateful_dataloader": loading.pop("stateful", False)} | (settings or {})
    accelerator = accelerate.Accelerator(
        cpu=True,
        gradient_accumulation_steps=accumulation,
        step_scheduler_with_optimizer=schedule != "by epoch",
        project_config=ProjectConfiguration(folder, automatic_checkpoint_naming=bool(keep), total_limit=keep),
        dataloader_config=DataLoaderConfiguration(**configuration),
    )
    if loop == "unseeded":
        torch.manual_seed(os.getpid())
    optimizer = run.optimizer()
    schedulers = {
        "steps times ranks": lambda: linear(optimizer, 40 * accelerator.num_processes),
        "cosine times ranks": lambda: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40 * world()[1]),
        "batches": lambda: linear(optimizer, epochs * count // batch),
    }
    scheduler = schedulers.get(schedule, lambda: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9))()
    loader = loader_of(kind, count, batch, **loading)
    run.layers, optimizer, scheduler, loader = accelerator.prepare(run.layers, optimizer, scheduler, loader)
    accelerator.register_for_checkpointing(counts)
    offered = hf_runtime.attach(accelerator, **attaching or {})
    if path := offered if given == "offered" else given:
        accelerator.load_state(path)

    def train_an_epoch(epoch):
        for number, rows in enumerate(loader):
            with accelerator.accumulate(run.layers):
                accelerator.backward(run.loss(rows["ids"], counts.steps + 1, epoch, optimizer))
                optimizer.step()
                if schedule != "by epoch":
                    scheduler.step()
                optimizer.zero_grad()
            counts.steps += accelerator.sync_gradients
            is_due = accelerator.sync_gradients and save_every and counts.steps % save_every == 0
            if is_due or (epoch, number) == save_at_batch:
                accelerator.save_state(f"{folder}/step-{counts.steps}")
        if schedule == "by epoch":
            scheduler.step()
        counts.epochs += 1
        if save_at_batch == "last":
            accelerator.save_state(f"{folder}/epoch-{epoch}")

    if loop == "from zero":
        for epoch in range(epochs):
            train_an_epoch(epoch)
    elif loop == "skips":
        for epoch in range(epochs):
            if epoch >= counts.epochs:
                train_an_epoch(epoch)
    elif loop == "what is left":
        for _ in range(epochs - counts.epochs):
            train_an_epoch(counts.epochs)
    elif loop in ("steps from zero", "steps"):
        endless = (rows for _ in iter(int, 1) for rows in loader)
        for step in range(counts.steps if loop == "steps" else 0, 20):
            accelerator.backward(run.loss(next(endless)["ids"], step + 1, 0, optimizer))
            optimizer.step()
            optimizer.zero_grad()
            counts.steps += 1
    elif loop == "list":
        for epoch in list(range(epochs)):
            train_an_epoch(epoch)
    else:
        for epoch in range(loader.iteration, epochs):
            train_an_epoch(epoch)
    if save_at_batch == "last":
        accelerator.save_state(f"{folder}/final")
    return run.result(), counts.state_dict()
