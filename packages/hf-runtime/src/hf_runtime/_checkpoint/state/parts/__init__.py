"""The kinds of object that are restored in place. A new kind is a `Part`, listed here."""

from hf_runtime._checkpoint.state.parts.base import Generator, Part, Stateful
from hf_runtime._checkpoint.state.parts.deepspeed import Engine, EngineOptimizer
from hf_runtime._checkpoint.state.parts.loader import Loader
from hf_runtime._checkpoint.state.parts.megatron import MegatronOptimizer, MegatronScheduler
from hf_runtime._checkpoint.state.parts.model import Model, Weights
from hf_runtime._checkpoint.state.parts.optimizer import Optimizer
from hf_runtime._checkpoint.state.parts.sharded_optimizers import ZeroRedundancy
from hf_runtime._checkpoint.state.parts.torch_loader import TorchLoader

KINDS: tuple[type[Part], ...] = (
    Engine,
    Model,
    Weights,
    EngineOptimizer,
    ZeroRedundancy,
    Optimizer,
    Generator,
    MegatronOptimizer,
    MegatronScheduler,
    TorchLoader,
    Loader,
    Stateful,
)
"""The first that handles a value gets it."""
