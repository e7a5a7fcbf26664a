"""A user's Megatron script, on made-up tokens that follow a rule. It knows nothing of our packages."""

import cuda_on_cpu  # noqa: F401
import torch
from megatron.core.enums import ModelType
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 1 << 20

    def __getitem__(self, index):
        start, stride = divmod(index * 7919 % 9700, 97)
        return (start + (stride % 3 + 1) * torch.arange(get_args().seq_length + 1)) % 100


def datasets(sizes, vp_stage=None):
    return Tokens(), Tokens() if get_args().eval_iters else None, None


def forward_step(batches, model):
    tokens = next(batches)
    length = tokens.shape[1] - 1
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    losses = model(tokens[:, :-1], torch.arange(length).expand(len(tokens), -1), future, labels=tokens[:, 1:])

    def loss_of(losses):
        total, count = losses.float().sum(), torch.tensor(losses.numel())
        return total, count, {"lm loss": torch.stack([total.detach(), count.float()])}

    return losses, loss_of


def main(forward_step):
    datasets.is_distributed = True
    args = parse_and_validate_args()
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    main(forward_step)
