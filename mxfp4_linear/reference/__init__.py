"""The numerical contract in plain torch: the twin that kernels are checked against."""

from collections.abc import Callable

import torch
from torch import Tensor

from mxfp4_linear.reference.nonlinearity import Nonlinearity
from weight_tools import codec
from weight_tools.transforms import apply_blocks


def round_activations(x: Tensor, activations: str, transform: Tensor | None = None) -> Tensor:
    """The fp32 values that the weight multiplies: `x`, transformed, then quantized."""
    if transform is not None:
        x = apply_blocks(x, transform)
    return codec.round_activations(x, activations)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activations: str = "bf16",
    transform: Tensor | None = None,
) -> Tensor:
    """The layer's output for a dequantized `weight`.

    Sums are in fp64, which no global setting such as TF32 can coarsen.
    """
    y = round_activations(x, activations, transform).double() @ weight.double().T
    return (y if bias is None else y + bias).to(torch.float32).to(x.dtype)


# product(expert, rows) is the fp32 result of one of an expert's matrices, with its bias.
Product = Callable[[int, Tensor], Tensor]


def stack_product(
    weight_of: Callable[[int], Tensor],
    bias: Tensor | None = None,
    activations: str = "bf16",
    transform: Tensor | None = None,
) -> Product:
    """The `Product` of dequantized weights, which `weight_of` gives one at a time."""

    def product(expert: int, rows: Tensor) -> Tensor:
        rounded = round_activations(rows, activations, transform)
        return linear(rounded, weight_of(expert), None if bias is None else bias[expert])

    return product


def activate(sums: Tensor, nonlinearity: Nonlinearity) -> Tensor:
    """[rows, gate then up] -> [rows, intermediate]."""
    name, alpha, beta, limit = nonlinearity
    if name == "relu2":
        return sums.relu().square()
    gate, up = sums.chunk(2, dim=-1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + beta
    if name == "gelu_tanh":
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    return gate * torch.sigmoid(alpha * gate) * up


def experts_here(ids: Tensor, count: int, expert_map: Tensor | None = None) -> Tensor:
    """The place among `count` experts of each id, or -1."""
    ids = ids.long()
    if expert_map is not None:
        is_named = (ids >= 0) & (ids < len(expert_map))
        ids = expert_map.long()[ids * is_named].where(is_named, -1)
    return ids.where((ids >= 0) & (ids < count), -1)


def experts(
    x: Tensor,
    places: Tensor,
    weights: Tensor,
    products: tuple[Product, Product],
    nonlinearity: Nonlinearity,
    weights_on_input: bool = False,
    activate: Callable[[Tensor, Nonlinearity], Tensor] = activate,
) -> Tensor:
    """The experts' output for x [M, H], and `experts_here` and router weights of [M, k]."""
    up, down = products
    weights = weights.float()
    if weights_on_input:
        x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
    terms = x.new_zeros(*places.shape, x.shape[1], dtype=torch.float32)
    for expert in places[places >= 0].unique().tolist():
        tokens, slots = torch.where(places == expert)
        # In fp64, since torch's vector and scalar routines differ in fp32's last place.
        inner = activate(up(expert, x[tokens]).double(), nonlinearity).float().to(x.dtype)
        terms[tokens, slots] = down(expert, inner).to(x.dtype) * weights[tokens, slots, None]
    return sum(terms.unbind(1), terms.new_zeros(())).to(x.dtype)
