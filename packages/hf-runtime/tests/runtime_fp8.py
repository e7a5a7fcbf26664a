"""FP8 weights that behave as those of Transformer Engine and torchao do, as far as a checkpoint can tell."""

import torch

aten = torch.ops.aten


class Flattened(torch.Tensor):
    """As torchao's. It names its inner tensors, and torch pickles its attributes."""

    code_dtype = torch.float8_e4m3fn

    def __new__(cls, codes, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)
        made.codes, made.scale = codes, scale
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, *_):
        return cls(**inner)

    @classmethod
    def of(cls, values):
        scale = values.abs().max().reshape(1) / 400
        return cls((values / scale).to(torch.float8_e4m3fn).view(cls.code_dtype), scale)

    def plain(self):
        return self.codes.float() * self.scale

    def take(self, other):
        self.codes.copy_(other.codes)
        self.scale.copy_(other.scale)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        first = args[0]
        if operator is aten.detach.default:
            return cls(first.codes.detach(), first.scale.detach())
        if operator is aten.empty_like.default:
            return cls(torch.empty_like(first.codes), torch.empty_like(first.scale))
        if operator is aten.copy_.default and isinstance(first, cls) and isinstance(args[1], cls):
            first.take(args[1])
            return first
        values = [each.plain() if isinstance(each, cls) else each for each in args]
        result = operator(*values, **kwargs or {})
        if operator._schema.is_mutable and isinstance(first, cls):
            first.take(cls.of(result))
            return first
        return result


class Cached(Flattened):
    """As Transformer Engine's. It computes from a cached transpose, which its pickle omits and `copy_` renews."""

    code_dtype, transpose = torch.uint8, None

    def plain(self):
        if self.transpose is None:
            self.transpose = self.codes.view(torch.float8_e4m3fn).float().T.clone()
        return self.transpose.T * self.scale

    def take(self, other):
        super().take(other)
        self.transpose = None

    def __reduce_ex__(self, protocol):
        return Cached, (self.codes, self.scale)


def linear(kind, seed, width=64, device="cpu"):
    torch.manual_seed(seed)
    layer = torch.nn.Linear(width, width).to(device)
    layer.weight = torch.nn.Parameter(kind.of(layer.weight.detach()))
    return layer
