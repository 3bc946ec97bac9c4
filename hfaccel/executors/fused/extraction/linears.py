"""Reads weights and linears in every form: plain, quantised, sharded, adapted or offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.distributed.device_map import stored_weight
from hfaccel.distributed.tensor_parallel import GroupAllReduce, Shard, is_deepspeed, shard_of
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.extraction import opaque
from hfaccel.inspection import call_alteration, instance_forward
from hfaccel.kernels.backend import TRITON, backend_for
from hfaccel.kernels.gemm.weights import ChannelScaledWeight, OpaqueModule
from hfaccel.kernels.operands import Linear, Lora
from hfaccel.quantization.dtensor import local
from hfaccel.quantization.scaled import read_channel_scaled

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN = (nn.Parameter, Tensor)
# Each of these adds the same update to whatever its base layer gives.
_LORA_CLASSES = {
    ("peft.tuners.lora.layer", "Linear"),
    ("peft.tuners.lora.bnb", "Linear4bit"),
    ("peft.tuners.lora.bnb", "Linear8bitLt"),
    ("peft.tuners.lora.torchao", "TorchaoLoraLinear"),
    ("peft.tuners.lora.gptq", "GPTQLoraLinear"),
    ("peft.tuners.lora.awq", "AwqLoraLinear"),
}


def check_fit(shapes_agree: bool) -> None:
    """Where torch would broadcast or raise an error, a kernel would read out of bounds."""
    if not shapes_agree:
        raise Unsupported("the weights' shapes do not fit one another")


class LinearExtractor:
    """Notes what it has read, for the graphs and the prefix cache. See `ModelSpec`."""

    def __init__(self, stored_dtype: torch.dtype, dtype: torch.dtype, device: torch.device) -> None:
        self.stored_dtype, self.dtype = stored_dtype, dtype
        self.device = device  # Where the module that is being read has to run.
        self.fingerprint: list[Any] = [device, dtype]
        self.contents: list[Tensor] = []
        self.contents_are_known = self.capturable = self.tokens_are_independent = True
        self.called_modules = 0

    def linear(self, module: Any) -> Linear:
        cls, shard = type(module), None
        if (cls.__module__, cls.__name__) in _LORA_CLASSES:
            return self.adapted(module)
        if cls is not nn.Linear or call_alteration(module):
            shard = shard_of(module) if cls is nn.Linear or is_deepspeed(module) else None
            if shard is None:
                return self.called_linear(module, _features(module))
            opaque.check_callable(module)
            if not local(module.weight).numel() and backend_for(self.device) is TRITON:
                raise Unsupported("a rank's shard of a projection is empty; use fewer ranks")
        weight, bias = self.matrix(_parameter(module, "weight")), local(_parameter(module, "bias"))
        if weight is None:
            shape = (local(module.weight) if shard else module.weight).shape
            return self.called_linear(module, tuple(shape))
        all_reduce = self.all_reduce(shard)
        if all_reduce and all_reduce.group.rank():
            bias = None  # The sum needs it once.
        self.fingerprint.append(bias is None)
        check_fit(bias is None or bias.shape == weight.shape[:1])
        bias = None if bias is None else self.tensor(bias)
        return Linear(weight, bias, self.dtype, (), all_reduce)

    def adapted(self, module: Any) -> Linear:
        self.check_plain(module)
        if module.disable_adapters and module.merged:
            module.unmerge()  # As its next forward would.
        idle = module.disable_adapters or module.merged
        names = [] if idle else [name for name in module.active_adapters if name in module.lora_A]
        variants = {type(kind).__name__ for x, kind in module.lora_variant.items() if x in names}
        if unknown := variants - {"DoraLinearVariant"}:
            raise Unsupported(f"an adapter is a {min(unknown)}; merge it")
        if variants or any(module.lora_B[name].bias is not None for name in names):
            return self.called_linear(module, _features(module))
        base = self.linear(module.base_layer)
        if names and (instance_forward(module.base_layer) or is_deepspeed(module.base_layer)):
            raise Unsupported("a sharded projection has an adapter; merge it before sharding")
        adapters = tuple(self.lora(module, name) for name in names)
        for down, up, _ in adapters:
            check_fit((len(up), down.shape[1]) == base.weight.shape and up.shape[1] == len(down))
        return base._replace(adapters=base.adapters + adapters)

    def lora(self, module: Any, name: str) -> Lora:
        dropout, halves = module.lora_dropout[name], (module.lora_A[name], module.lora_B[name])
        if dropout.training and getattr(dropout, "p", 0):
            raise Unsupported("LoRA dropout is active; call model.eval()")
        for part in (dropout, *halves):
            self.check_plain(part)
        if any(type(half) is not nn.Linear for half in halves):
            raise Unsupported("an adapter's own linears have been replaced")
        self.fingerprint.append(module.scaling[name])
        down, up = (self.small_weight(half, any_dtype=True) for half in halves)
        return Lora(down, up, module.scaling[name])

    def called_linear(self, module: Any, shape: tuple[int, ...]) -> Linear:
        return Linear(self.called(module, shape), None, self.dtype)

    def called(self, module: Any, shape: tuple[int, ...], embeds: bool = False) -> OpaqueModule:
        opaque.check_callable(module)
        state = opaque.state_of(module)
        self.called_modules += 1
        self.capturable &= state is not None and opaque.can_be_captured(module)
        self.tokens_are_independent &= opaque.treats_tokens_independently(module)
        self.contents_are_known &= state is not None
        for leaf in state or ():
            if isinstance(leaf, Tensor):
                self.note(leaf)
            else:
                self.fingerprint.append(leaf)
        stored, dtype = self.stored_dtype, self.dtype

        def function(x: Tensor) -> Tensor:
            with torch.autocast(x.device.type, dtype, dtype != stored, cache_enabled=False):
                return module(x[None])[0].to(x.device, stored if embeds else dtype).contiguous()

        return OpaqueModule(function, shape)

    def all_reduce(self, shard: Shard | None) -> GroupAllReduce | None:
        if shard and shard.all_reduce:
            self.capturable &= shard.all_reduce.can_be_captured
            self.fingerprint.append(shard.all_reduce)
            return shard.all_reduce
        return None

    def matrix(self, weight: Tensor) -> Tensor | ChannelScaledWeight | None:
        """None if no kernel can read it where it lies."""
        weight = local(weight)
        if weight.device != self.device or weight.layout != torch.strided:
            return None
        if type(weight) in _PLAIN:
            return self.note(self.typed(weight)) if weight.is_contiguous() else None
        if scaled := read_channel_scaled(weight):
            self.note(scaled.codes)
            self.note(scaled.scales)
        return scaled

    def small_weight(self, module: Any, any_dtype: bool = False) -> Tensor:
        """A norm's or an adapter's, which is copied for the call if it lies elsewhere."""
        weight = _parameter(module, "weight")
        if weight.device != self.device:
            weight = stored_weight(module).to(self.device)
            self.capturable = self.contents_are_known = False
        return self.tensor(weight, any_dtype)

    def tensor(self, tensor: Tensor, any_dtype: bool = False) -> Tensor:
        if type(tensor) not in _PLAIN:
            raise Unsupported(f"a weight is a {type(tensor).__name__}")
        if tensor.device != self.device:
            raise Unsupported("one module's weights are on several devices")
        if not tensor.is_contiguous():
            raise Unsupported("a weight is not contiguous")
        return self.note(tensor if any_dtype and tensor.dtype in DTYPES else self.typed(tensor))

    def typed(self, tensor: Tensor) -> Tensor:
        if tensor.dtype != self.stored_dtype:
            raise Unsupported(f"the weights mix {self.stored_dtype} and {tensor.dtype}")
        return tensor

    def note(self, tensor: Tensor) -> Tensor:
        self.fingerprint += (tensor.data_ptr(), tensor.shape, tensor.dtype)
        self.contents.append(tensor)
        return tensor

    def check_plain(self, module: nn.Module) -> None:
        if change := call_alteration(module):
            raise Unsupported(f"a {type(module).__name__} module has {change}")

    @contextmanager
    def outside_graphs(self) -> Iterator[None]:
        """For the embedding and the head, which a graph can do without."""
        capturable = self.capturable
        yield
        self.capturable = capturable


def _parameter(module: nn.Module, name: str) -> Any:
    """Several times as fast as the attribute, which adds up over a model at every call."""
    return module._parameters[name] if name in module._parameters else getattr(module, name)


def _features(module: Any) -> tuple[int, int]:
    cls = type(module)
    if not (hasattr(module, "out_features") and hasattr(module, "in_features")):
        raise Unsupported(f"a projection is a {cls.__module__}.{cls.__name__}")
    if shard_of(module):
        raise Unsupported(f"a sharded projection is a {cls.__name__}; use fp8 or int8 weights")
    return module.out_features, module.in_features
