"""Jobs whose models, or whose hooks, need more than the trainer's own checkpoint gives them."""

import torch
from torch.utils.data import DataLoader

import hf_runtime
from runtime_trainer_jobs import Journal, Samples, loss_of, network, seed, world


def state_of(model):
    return [each.tolist() for each in model.state_dict().values()]


def adapted(
    folder, notice_at=None, crash_at=None, *, family="llama", adapter="peft", compiled=None, beside=False,
    second_adapter=False, ignored=False, attached=True, sharded=False, snapshot_every=None, **settings,
):  # fmt: skip
    import peft
    import transformers

    journal = Journal(folder, notice_at, crash_at)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    seed(0)
    model = base = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes)
    )
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    if beside:  # its statistics are trained, though it has no gradient
        base.model.norm = torch.nn.Sequential(base.model.norm, torch.nn.BatchNorm1d(4))
    if adapter == "peft":
        model = peft.get_peft_model(base, config)
    elif adapter == "built in":
        base.add_adapter(config)
    if second_adapter:
        model.add_adapter("second", config)
        model.base_model.set_adapter(["default", "second"])
    if beside:
        base.model.layers[0].mlp.down_proj.weight.requires_grad_(True)
    if ignored:
        base._keys_to_ignore_on_save = ["model.norm.weight"]
    if compiled == "layer":
        base.model.layers[0].mlp = torch.compile(base.model.layers[0].mlp, backend="eager")
    elif compiled:
        model = torch.compile(model, backend="eager")
    torch.compiler.set_stance("force_eager")  # the wrappers matter here, and tracing takes seconds
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (8, 4))]

    class Trainer(transformers.Trainer):
        def training_step(self, model, inputs, *rest):
            journal.begin_step(self.state.global_step + 1, inputs["input_ids"])
            return super().training_step(model, inputs, *rest)

    class Seen(transformers.TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            history[state.global_step] = state_of(base)

    history = {}
    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.02,
        "save_strategy": "no",
    }
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "remove_unused_columns": False}
    trainer = Trainer(
        model,
        transformers.TrainingArguments(folder, **quiet, label_names=["labels"], **defaults | settings),
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda _: {"step": trainer.state.global_step},
        callbacks=[Seen()],
    )
    trainer.is_fsdp_enabled = sharded  # Accelerate has no FSDP on a CPU
    trainer.train(
        resume_from_checkpoint=hf_runtime.attach(trainer, snapshot_every=snapshot_every) if attached else None
    )
    trainer.save_model(f"{folder}/final")
    return {"state": state_of(base), "second step": history.get(2) if settings else None}


def trainer_hooks(folder, notice_at=None, crash_at=None, *, reads_files=False, **attaching):
    import transformers

    journal, seen = Journal(folder, notice_at, crash_at), {}

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def forward(self, x, ids, labels):
            journal.begin_step(trainer.state.global_step + 1, ids)
            return {"loss": loss_of(self.layers, x, labels)}

    class Trainer(transformers.Trainer):
        def floating_point_ops(self, inputs):
            return 10

        def get_train_dataloader(self):
            seen["loader"] = state_of(self.model)
            return super().get_train_dataloader()

        def create_optimizer(self, *arguments):
            seen["optimizer"] = state_of(self.model)
            return super().create_optimizer(*arguments)

    class Reader(Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)

    class Begin(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, **_):
            moments = [each["exp_avg"].tolist() for each in optimizer.state.values()]
            seen["begin"] = (state.global_step, state.epoch, state.total_flos, state.log_history[:], moments)

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        max_steps=5,
        logging_steps=2,
        save_strategy="no",
    )
    trainer = (Reader if reads_files else Trainer)(
        Model(), arguments, train_dataset=Samples(40), callbacks=[Begin()]
    )
    trainer.train(resume_from_checkpoint=hf_runtime.attach(trainer, **attaching))
    return seen, state_of(trainer.model)


def lightning_hooks(folder, notice_at=None, crash_at=None, *, zero=False, grows=True, **attaching):
    import lightning
    from lightning.pytorch.utilities import rank_zero_only
    from torch.distributed.optim import ZeroRedundancyOptimizer

    journal, seen = Journal(folder, notice_at, crash_at), {}
    rank_zero_only.rank = world()[0]

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = network()
            self.layers.append(torch.nn.BatchNorm1d(2))
            if grows:
                self.register_buffer("growing", torch.zeros(0, dtype=torch.int64))

        def training_step(self, batch):
            journal.begin_step(self.global_step + 1, batch["ids"])
            if hasattr(self, "growing"):
                self.growing = torch.cat([self.growing, batch["ids"]])
            return loss_of(self.layers, batch["x"], batch["labels"])

        def on_save_checkpoint(self, checkpoint):
            checkpoint["moments"] = sum(len(each.get("state", ())) for each in checkpoint["optimizer_states"])

        def on_load_checkpoint(self, checkpoint):
            state = checkpoint["state_dict"]
            if "growing" in state:
                self.growing = torch.empty_like(state["growing"])
            seen["weights"] = {name: each.tolist() for name, each in state.items() if "running" not in name}
            if not zero:
                moments = checkpoint["optimizer_states"][0]["state"].values()
                seen["moments"] = (checkpoint["moments"], [each["exp_avg"].tolist() for each in moments])
                checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.01
                state["layers.0.bias"] = state["layers.0.bias"] * 2

        def configure_optimizers(self):
            seen["optimizer"] = [each.tolist() for each in self.parameters()]
            if zero:
                return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.05)
            return torch.optim.AdamW(self.parameters(), 0.05)

    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        default_root_dir=folder, accelerator="cpu", devices=world()[1], max_epochs=1, **off
    )
    model = Model()
    trainer.fit(
        model, DataLoader(Samples(24), 2, shuffle=True), ckpt_path=hf_runtime.attach(trainer, **attaching)
    )
    return seen, [each.tolist() for each in model.parameters()]


def lightning_finetuning(folder, notice_at=None, crash_at=None, **attaching):
    import lightning

    journal = Journal(folder, notice_at, crash_at)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = network().append(torch.nn.BatchNorm1d(2)), torch.nn.Linear(2, 2)

        def training_step(self, batch):
            journal.begin_step(self.global_step + 1, batch["ids"])
            return loss_of(lambda x: self.head(self.backbone(x)), batch["x"], batch["labels"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.head.parameters(), 0.05)

    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    unfreezing = lightning.pytorch.callbacks.BackboneFinetuning(1)
    trainer = lightning.Trainer(
        default_root_dir=folder, accelerator="cpu", max_epochs=3, callbacks=[unfreezing], **off
    )
    model = Model()
    trainer.fit(model, DataLoader(Samples(6), 2), ckpt_path=hf_runtime.attach(trainer, **attaching))
    return state_of(model)
