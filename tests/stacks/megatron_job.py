"""The bed's Megatron script, with faults."""

import pretrain_gpt

# isort: split
import faults
from megatron.training import get_args

chunks = {}


def forward_step(batches, model):
    chunks[id(model)] = model
    if model.training:
        faults.working_on(get_args().curr_iteration + 1)
    return pretrain_gpt.forward_step(batches, model)


pretrain_gpt.main(forward_step)
faults.ends_with(each for chunk in chunks.values() for each in chunk.parameters())
