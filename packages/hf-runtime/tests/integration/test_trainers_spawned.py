"""Lightning's `ddp_spawn`, which pickles the trainer and all that `attach` has hung on it."""

import re
import subprocess
import sys

import pytest

from runtime_harness import environment

SCRIPT = """
import signal, lightning, torch, hf_runtime

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, _):
        if self.global_rank == 0:
            print("step", self.global_step + 1, flush=True)
            if self.global_step == 2:
                signal.raise_signal(signal.SIGTERM)
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp_spawn", max_epochs=1, enable_progress_bar=False
    )
    checkpoint = hf_runtime.attach(trainer, snapshot_every=1)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(12, 2)), ckpt_path=checkpoint)
"""


def test_ranks_that_lightning_spawns_suspend_and_resume(tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "train.py").write_text(SCRIPT)
    env = environment(HF_RUNTIME_BACKEND="signals", OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo")
    first, second = (
        subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
        for _ in range(2)
    )
    assert "exit code 75" in first.stderr
    assert second.returncode == 0, second.stderr
    assert re.findall(r"(?m)^step (\d)", first.stdout + second.stdout) == list("123456")
