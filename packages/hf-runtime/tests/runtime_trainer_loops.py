"""Jobs that use more of each trainer than a single model, loader and optimiser."""

import itertools

import torch
from torch.utils.data import DataLoader

import hf_runtime
from runtime_trainer_jobs import Counter, Journal, Samples, loss_of, network, seed, weights_of


def language_model(folder, notice_at=None, *, family, stateful_arguments=False, grows=False, **settings):
    import transformers

    journal = Journal(folder, notice_at, None)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    if grows:
        model.extra = torch.nn.Linear(1, 1)
    tokens = [[(3 * row + column) % 16 for column in range(4)] for row in range(5)]
    data = [{"input_ids": row, "labels": row} for row in tokens]

    class Trainer(transformers.Trainer):
        def training_step(self, model, inputs, *rest):
            journal.begin_step(self.state.global_step + 1, inputs["input_ids"])
            return super().training_step(model, inputs, *rest)

    class Count(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
        def __init__(self, count=0):
            self.count = count

        def on_step_end(self, *_, **__):
            self.count += 1

        def state(self):
            return {"args": {"count": self.count}, "attributes": {}}

    count = Count()
    defaults = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    trainer = Trainer(
        model,
        transformers.TrainingArguments(folder, **quiet, **defaults | settings),
        train_dataset=data,
        eval_dataset=data,
        compute_metrics=lambda _: {"step": trainer.state.global_step},
        callbacks=[count] if stateful_arguments else [],
    )
    trainer.train(resume_from_checkpoint=hf_runtime.attach(trainer))
    best = trainer.state.best_model_checkpoint
    return {
        "weights": weights_of(model),
        "best": best and weights_of(type(model).from_pretrained(best)),
        "count": count.count,
    }


def data_module(
    folder, notice_at=None, *, callback=None, manual=None, fits_again=False, norm=False, **settings
):
    import lightning
    from torchdata.stateful_dataloader import StatefulDataLoader

    journal = Journal(folder, notice_at, None)

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            data = Samples(6)
            if self.trainer.reload_dataloaders_every_n_epochs:
                chosen = torch.randperm(20)[: 6 + 2 * self.trainer.current_epoch]
                data = torch.utils.data.Subset(Samples(20), chosen.tolist())
            return StatefulDataLoader(data, 2, shuffle=True)

        def val_dataloader(self):
            return DataLoader(Samples(2 + 2 * self.trainer.current_epoch), 2)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.parts = torch.nn.ModuleList([network(), torch.nn.Linear(4, 2)])
            if norm:
                self.parts[0].append(torch.nn.BatchNorm1d(2))
            self.automatic_optimization = manual is None

        def training_step(self, batch, index):
            journal.begin_step(self.trainer.fit_loop.epoch_loop.total_batch_idx + 1, batch["ids"])
            loss = sum(loss_of(part, batch["x"], batch["labels"]) for part in self.parts)
            if manual is None:
                return loss
            self.manual_backward(loss)
            for optimizer, every in zip(self.optimizers(), manual, strict=True):
                if (index + 1) % every == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            return None

        def validation_step(self, batch):
            journal.write("validate", loss_of(self.parts[0], batch["x"], batch["labels"]).item())

        def configure_optimizers(self):
            if manual:
                return [torch.optim.AdamW(part.parameters(), 0.05) for part in self.parts]
            optimizer = torch.optim.AdamW(self.parameters(), 0.05)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]

    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        callbacks=[getattr(lightning.pytorch.callbacks, callback[0])(*callback[1:])] if callback else [],
        max_epochs=3,
        **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False) | settings,
    )
    model, data = Model(), Data()
    trainer.fit(model, datamodule=data, ckpt_path=hf_runtime.attach(trainer))
    if fits_again:
        trainer.fit_loop.max_epochs += 1
        trainer.fit(model, datamodule=data)
    return weights_of(model)


def two_of_each(folder, notice_at=None, *, shape):
    import accelerate

    journal, counter = Journal(folder, notice_at, None), Counter()
    accelerator = accelerate.Accelerator(cpu=True, project_dir=folder)
    models = accelerator.prepare(network(), torch.nn.Linear(4, 2))
    optimizers = accelerator.prepare(*(torch.optim.AdamW(model.parameters(), 0.05) for model in models))
    noisy = shape != "cycle"  # whose batches are made again, with other draws
    long, short = accelerator.prepare(
        *(DataLoader(Samples(count, noisy), 2, shuffle=True) for count in (9, 6))
    )
    accelerator.register_for_checkpointing(counter)
    if checkpoint := hf_runtime.attach(accelerator):
        accelerator.load_state(checkpoint)

    def train(batch, *which):
        counter.steps += 1
        journal.begin_step(counter.steps, batch["ids"])
        for index in which:
            accelerator.backward(loss_of(models[index], batch["x"], batch["labels"]))
            optimizers[index].step()
            optimizers[index].zero_grad()

    def endless(loader):
        while True:
            yield from loader

    batches = itertools.cycle(long) if shape == "cycle" else endless(short if shape == "beside" else long)
    turns = {"in turn": [[1], [0]], "uneven": [[0], [1], [1]], "one idle": [[0]], "cycle": [[0, 1]]}
    while shape in turns and counter.steps < 12:
        for which in turns[shape]:
            train(next(batches), *which)
    for _ in range((long if shape == "beside" else short).iteration, 0 if shape in turns else 2):
        if shape == "zip":
            for first, second in zip(long, short, strict=False):
                train(first, 0)
                train(second, 1)
        elif shape == "beside":
            for batch in long:
                train(batch, 0)
                train(next(batches), 1)
        elif shape == "breaks early":
            for batch in short:
                if counter.steps == 2:
                    counter.steps += 1
                    break
                train(batch, 0, 1)
        else:
            for batch in itertools.chain(long, short):
                train(batch, 0, 1)
    return [weights_of(model) for model in models]
