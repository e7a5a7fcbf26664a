"""What MindSpeed and MindSpeed-LLM do to Megatron, in small.

They replace `train_step` after Megatron's import, take it and the save by name, and have a loop of their own, which
never calls `checkpoint_and_decide_exit`.
"""

import pretrain_gpt

# isort: split
import faults
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.training import get_args, get_timers, training
from megatron.training.training import save_checkpoint

megatrons_step = training.train_step


def train_step(*args):
    faults.working_on(get_args().curr_iteration + 1)
    return megatrons_step(*args, get_forward_backward_func())


def train(forward_step, model, optimizer, scheduler, batches, _, __, config, *___, **____):
    args = get_args()
    config.grad_scale_func, config.finalize_model_grads_func = optimizer.scale_loss, finalize_model_grads
    get_timers()("interval-time", log_level=0).start()
    for step in range(args.iteration, args.train_iters):
        args.curr_iteration = step
        train_step(forward_step, batches, model, optimizer, scheduler, config)
        args.consumed_train_samples += args.global_batch_size
        if step == 4:
            save_checkpoint(5, model, optimizer, scheduler, 0)
    faults.ends_with(model[0].parameters())
    return args.train_iters, 0


training.train_step, training.train = train_step, train
pretrain_gpt.main(pretrain_gpt.forward_step)
