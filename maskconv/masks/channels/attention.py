"""`nn.MultiheadAttention` as four linear layers. The stock module cannot lose a head, as it must keep its width."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class SplitAttention(nn.Module):
    """An `nn.MultiheadAttention`, with its arguments and results, whose heads may be narrower than its input."""

    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    out_proj: nn.Linear
    num_heads: int
    head_dim: int
    dropout: float
    batch_first: bool

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint about attn_mask, so pass that too.")
        batch_axis = 0 if self.batch_first or query.dim() == 2 else 1

        def heads(x: Tensor) -> Tensor:
            return x.movedim(batch_axis, 0).unflatten(-1, (-1, self.head_dim)).transpose(-2, -3)

        q, k, v = heads(self.q_proj(query)), heads(self.k_proj(key)), heads(self.v_proj(value))
        bias = None if attn_mask is None else _additive(attn_mask, q)
        if bias is not None and bias.dim() == 3:
            bias = bias.reshape(*q.shape[:-1], k.shape[-2])
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q)[..., None, None, :]
            bias = padding if bias is None else bias + padding
        weights = None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.transpose(-1, -2)
            weights = F.dropout((scores if bias is None else scores + bias).softmax(-1), self.dropout, self.training)
            output, weights = weights @ v, weights.mean(-3) if average_attn_weights else weights
        else:
            output = F.scaled_dot_product_attention(q, k, v, bias, self.dropout if self.training else 0.0)
        return self.out_proj(output.transpose(-2, -3).flatten(-2).movedim(0, batch_axis)), weights

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, head_dim={self.head_dim}"


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    return mask if mask.is_floating_point() else torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)


def split_attention(model: nn.Module, wanted: Callable[[str], bool] = lambda name: True) -> None:
    """Make each `nn.MultiheadAttention` of `model` a `SplitAttention`, in place, unless it adds keys of its own."""
    for name, module in list(model.named_modules()):
        if (
            type(module) is nn.MultiheadAttention
            and module.bias_k is None
            and not module.add_zero_attn
            and wanted(name)
        ):
            _split(module)
    _switch_nested_tensors(model)


def join_attention(model: nn.Module) -> None:
    """Undo `split_attention` wherever nothing was cut out. Masks on the three projections are dropped."""
    for module in list(model.modules()):
        if type(module) is SplitAttention:
            _join(module)
    _switch_nested_tensors(model)


def _split(module: Any) -> None:
    packed, bias = module.in_proj_weight, module.in_proj_bias
    for index, name in enumerate(PROJECTIONS):
        source = getattr(module, f"{name}_weight") if packed is None else packed
        weight = source if packed is None else packed.chunk(3)[index]
        layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta").train(module.training)
        layer.weight = nn.Parameter(weight.detach().clone(), source.requires_grad)
        if bias is not None:
            layer.bias = nn.Parameter(bias.chunk(3)[index].detach().clone(), bias.requires_grad)
        module.add_module(name, layer)
        setattr(module, f"{name}_weight", None)
    module._modules["out_proj"] = module._modules.pop("out_proj")  # last, as it runs
    # Without these, a TransformerEncoderLayer calls the module instead of torch's fused kernel.
    module.in_proj_weight = module.in_proj_bias = None
    module.__class__ = SplitAttention


def _join(module: Any) -> None:
    layers = [getattr(module, name) for name in PROJECTIONS]
    shapes = [(module.embed_dim, inputs) for inputs in (module.embed_dim, module.kdim, module.vdim, module.embed_dim)]
    if [layer.weight.shape for layer in (*layers, module.out_proj)] != shapes:
        return

    def packed(tensors: list[Tensor]) -> nn.Parameter:
        return nn.Parameter(torch.cat(tensors).detach(), tensors[0].requires_grad)

    if module.embed_dim == module.kdim == module.vdim:
        module.in_proj_weight = packed([layer.weight for layer in layers])
    else:
        for name, layer in zip(PROJECTIONS, layers, strict=True):
            setattr(module, f"{name}_weight", packed([layer.weight]))
    if module.q_proj.bias is not None:
        module.in_proj_bias = packed([layer.bias for layer in layers])
    for name in PROJECTIONS:
        delattr(module, name)
    module.__class__ = nn.MultiheadAttention


def _switch_nested_tensors(model: nn.Module) -> None:
    """An encoder may pack padded inputs into nested tensors, which only the stock attention takes."""
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoder):
            wanted = vars(encoder).pop("_wants_nested_tensor", encoder.use_nested_tensor)
            split = any(isinstance(module, SplitAttention) for module in encoder.modules())
            encoder.use_nested_tensor = wanted and not split
            if split:
                vars(encoder)["_wants_nested_tensor"] = wanted
