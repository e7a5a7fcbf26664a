"""One small job under each trainer, with dropout, shuffling and noisy samples.

Each writes what it does to a journal that outlives the attempt, so that a test sees work done twice or never.
"""

import contextlib
import os
import random
import signal
import sys
from pathlib import Path

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import hf_runtime
from runtime_harness import recording_launcher


def world():
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Journal:
    def __init__(self, folder, notice_at, crash_at):
        Path(folder).mkdir(exist_ok=True)
        self.path = Path(folder, f"journal-{world()[0]}")
        self.signals = {notice_at: signal.SIGTERM, crash_at: signal.SIGKILL}

    def write(self, *words):
        with self.path.open("a") as file:
            print(*words, file=file)

    def begin_step(self, step, ids):
        rank, ranks = world()
        if step in self.signals and rank == ranks - 1:
            signal.raise_signal(self.signals.pop(step))
        self.write("train", step, ids.tolist())


class Samples(Dataset):
    def __init__(self, count, noisy=True):
        self.count, self.noisy = count, noisy

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        x = torch.arange(4.0).add(index).sin()
        if self.noisy:
            x = x + (torch.rand(4) + random.random() + numpy.random.rand()) / 10
        return {"x": x, "ids": index, "labels": x.sum()}


class Stream(IterableDataset):
    def __init__(self, count):
        self.samples = Samples(count, noisy=False)

    def __iter__(self):
        return (self.samples[index] for index in range(self.samples.count))


class StreamWithState(Stream):
    index = 0

    def __iter__(self):
        while self.index < self.samples.count:
            self.index += 1
            yield self.samples[self.index - 1]
        self.index = 0

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.index = state["index"]


def training_data(batches, *, stream=False, noisy=True):
    count = 2 * batches * world()[1]
    return (StreamWithState if stream == "with state" else Stream)(count) if stream else Samples(count, noisy)


def seed(number):
    for function in (random.seed, numpy.random.seed, torch.manual_seed):
        function(number)


def network():
    seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 2))
    seed(1 + world()[0])
    return layers


def loss_of(layers, x, labels):
    return (layers(x).sum(1) - labels).square().mean()


def weights_of(model):
    return [getattr(each, "to_local", each.detach)().tolist() for each in model.parameters()]


def with_transformers(
    folder, notice_at=None, crash_at=None, *, scores=None, patience=None, stream=False, dies_saving=False,
    attached=True, snapshot_every=None, resumes=True, exact=True, **settings,
):  # fmt: skip
    import transformers

    journal = Journal(folder, notice_at, crash_at)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def forward(self, x, ids, labels):
            if self.training:
                journal.begin_step(trainer.state.global_step + 1, ids)
            return {"loss": loss_of(self.layers, x, labels), "logits": x}

    class Trainer(transformers.Trainer):
        def _save_optimizer_and_scheduler(self, *arguments):
            if dies_saving:
                signal.raise_signal(signal.SIGKILL)
            super()._save_optimizer_and_scheduler(*arguments)

    class Epochs(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            journal.write("epoch ends", state.global_step)

    def score(_):
        journal.write("evaluate", trainer.state.global_step)
        return {"score": (scores or {}).get(trainer.state.global_step, 0)}

    defaults = {"max_steps": 8, "per_device_train_batch_size": 2, "learning_rate": 0.05, "logging_steps": 3}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **quiet, **defaults | settings)
    trainer = Trainer(
        Model(),
        arguments,
        train_dataset=training_data(3 * arguments.gradient_accumulation_steps, stream=stream),
        eval_dataset=Samples(4),
        compute_metrics=score,
        callbacks=[Epochs(), *([transformers.EarlyStoppingCallback(patience)] if patience else [])],
    )
    checkpoint = hf_runtime.attach(trainer, snapshot_every=snapshot_every, exact=exact) if attached else None
    output = trainer.train(resume_from_checkpoint=checkpoint if resumes else None)
    assert not attached or output.training_loss == trainer.state.log_history[-1]["train_loss"]
    timed = ("_runtime", "_per_second")
    history = [
        {k: v for k, v in entry.items() if not k.endswith(timed)} for entry in trainer.state.log_history
    ]
    best = trainer.state.best_model_checkpoint
    return {"weights": weights_of(trainer.model), "history": history, "best": best and Path(best).name}


def sharded_strategy(kind, whole_file):
    from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

    if kind == "fsdp2":
        return ModelParallelStrategy(world()[1], 1, save_distributed_checkpoint=not whole_file)

    class OnCpu(FSDPStrategy):
        """Lightning refuses its own class without a GPU, and passes FSDP a GPU's index."""

        def _setup_model(self, model):
            return torch.distributed.fsdp.FullyShardedDataParallel(
                model, device_id=self.root_device, **self.kwargs
            )

    return OnCpu(state_dict_type="full" if whole_file else "sharded")


def with_lightning(
    folder, notice_at=None, crash_at=None, *, scheduler=("step", "step"), saver=None, patience=None,
    stateful=True, stream=False, workers=0, logger=False, sharding=None, attached=True,
    reads_log_dir=False, snapshot_every=None, resumes=True, **settings,
):  # fmt: skip
    import lightning
    import torchmetrics
    from lightning.pytorch import callbacks
    from lightning.pytorch.utilities import rank_zero_only
    from torchdata.stateful_dataloader import StatefulDataLoader

    journal = Journal(folder, notice_at, crash_at)
    rank_zero_only.rank = world()[0]  # read from the environment at import, before the fork

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.total = network(), torchmetrics.SumMetric()

        def configure_model(self):
            if sharding and sharding[0] == "fsdp2":
                torch.distributed.fsdp.fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            journal.begin_step(self.global_step + 1, batch["ids"])
            loss = loss_of(self.layers, batch["x"], batch["labels"])
            self.total.update(loss.detach())
            self.log("total", self.total, on_step=False, on_epoch=True)
            self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=2)
            return loss

        def validation_step(self, batch):
            journal.write(
                "validate", self.global_step, loss_of(self.layers, batch["x"], batch["labels"]).item()
            )
            self.log("distance", abs(self.global_step - 3.2), batch_size=2)  # best early, then ever worse

        def on_train_epoch_start(self):
            journal.write("epoch starts", self.current_epoch)

        def on_train_epoch_end(self):
            metrics = {name: value.item() for name, value in sorted(trainer.callback_metrics.items())}
            journal.write("epoch ends", self.current_epoch, metrics)

        def lr_scheduler_step(self, stepper, metric):
            journal.write("schedule", self.global_step, metric)
            super().lr_scheduler_step(stepper, metric)

        def configure_optimizers(self):
            optimizer, kinds = torch.optim.AdamW(self.parameters(), 0.05), torch.optim.lr_scheduler
            kind, interval = scheduler
            plateau = kinds.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            stepper = plateau if kind == "plateau" else kinds.StepLR(optimizer, 1, 0.8)
            config = {"scheduler": stepper, "interval": interval, "monitor": "distance", "strict": False}
            return {"optimizer": optimizer, "lr_scheduler": config}

    chosen = [callbacks.ModelCheckpoint(**saver)] if saver is not None else []
    chosen += [callbacks.EarlyStopping("distance", patience=patience)] if patience else []
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        devices=world()[1],
        strategy=sharded_strategy(*sharding) if sharding else "auto",
        callbacks=chosen,
        logger=logger and lightning.pytorch.loggers.CSVLogger(folder),
        enable_checkpointing=saver is not None,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 3} | settings,
    )
    model, data = (
        Model(),
        training_data(3 * trainer.accumulate_grad_batches, stream=stream, noisy=not workers),
    )
    loader = (StatefulDataLoader if stateful else DataLoader)(
        data, 2, shuffle=not stream, num_workers=workers
    )
    if reads_log_dir:
        assert trainer.logger.log_dir
    checkpoint = hf_runtime.attach(trainer, snapshot_every=snapshot_every) if attached else None
    trainer.fit(model, loader, DataLoader(Samples(2), 2), ckpt_path=checkpoint if resumes else None)
    best = saver is not None and Path(trainer.checkpoint_callback.best_model_path).name
    return {"weights": weights_of(model), "step": trainer.global_step, "best": best}


class Counter:
    steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def with_accelerate(
    folder, notice_at=None, crash_at=None, *, accumulation=1, save_every=None, stream=False, loading=None,
    project=None, prepares_loader=True, prepares_first=True, peeks=False, registers=True, main_saves=False, attached=True,
):  # fmt: skip
    import accelerate
    from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration

    journal = Journal(folder, notice_at, crash_at)
    accelerator = accelerate.Accelerator(
        cpu=True,
        gradient_accumulation_steps=accumulation,
        project_config=ProjectConfiguration(**{"project_dir": folder} | (project or {})),
        dataloader_config=DataLoaderConfiguration(**loading or {}),
    )
    if not prepares_first:
        hf_runtime.attach(accelerator)
    model, counter = network(), Counter()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if prepares_loader:
        loader = DataLoader(training_data(3 * accumulation, stream=stream), 2, shuffle=not stream)
        loader, held_out = accelerator.prepare(loader, DataLoader(Samples(4), 2))
    if registers:
        accelerator.register_for_checkpointing(counter)
    if checkpoint := attached and hf_runtime.attach(accelerator):
        accelerator.load_state(checkpoint)
    if peeks:
        next(iter(loader))

    def train_on(batch):
        with accelerator.accumulate(model) if accumulation > 1 else contextlib.nullcontext():
            loss = loss_of(model, batch["x"], batch["labels"])
            journal.begin_step(counter.steps + 1, batch["ids"])
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        counter.steps += accelerator.sync_gradients

    @torch.no_grad()
    def evaluate():
        journal.write(
            "evaluate", counter.steps, [loss_of(model, b["x"], b["labels"]).item() for b in held_out]
        )

    while not prepares_loader and counter.steps < 9:
        train_on({"x": torch.rand(2, 4), "labels": torch.rand(2), "ids": torch.randint(99, (2,))})
    for epoch in range(loader.iteration, 3) if prepares_loader else ():
        for batch in loader:
            train_on(batch)
            if accelerator.sync_gradients and counter.steps % 2 == 0:
                evaluate()
            is_saver = save_every and (accelerator.is_main_process or not main_saves)
            if accelerator.sync_gradients and is_saver and counter.steps % save_every == 0:
                accelerator.save_state(f"{folder}/periodic/{counter.steps}")
        journal.write("epoch ends", epoch)
        evaluate()
    return {"weights": weights_of(model), "steps": counter.steps}


def watched(folder, trainer, **options):
    sys.modules["hf_spawn"], told = recording_launcher()
    with contextlib.suppress(SystemExit):
        globals()[trainer](folder, **options)
    return list(dict.fromkeys(each for each in told if each[1] is not None))
