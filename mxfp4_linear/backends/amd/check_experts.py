"""The check at load for experts: both paths run on the user's GPU, and must be exactly right."""

import torch
from torch import Tensor

from mxfp4_linear import reference
from mxfp4_linear.backends.amd.check import versions
from mxfp4_linear.backends.base import Backend
from mxfp4_linear.nonlinearity import gate_first
from mxfp4_linear.packed import LayerSpec, PackedExperts, PackedWeight, Route
from mxfp4_linear.planning.amd.chips import Chip
from mxfp4_linear.planning.devices import family_named
from mxfp4_linear.planning.experts import best_of_each_path
from mxfp4_linear.planning.experts_problem import ExpertsProblem, Routing
from weight_tools import codec
from weight_tools.layouts import aiter

_M, _HIDDEN, _INTERMEDIATE = 5, 288, 40
_ROUTING = Routing(top_k=2, experts=3, named=3)


def fault(backend: Backend, chip: Chip, device: torch.device, activations: str) -> str | None:
    """What went wrong, if anything."""
    unavailable = backend.unavailable(device, activations)
    problem = ExpertsProblem(
        _M, _ROUTING, _HIDDEN, _INTERMEDIATE, activations, unavailable=unavailable
    )
    x, ids, weights, stacks = _exact_operands()
    expected = _expected(x, ids, weights, stacks, problem)
    up, down = (
        PackedWeight(
            *aiter.shuffle(q.to(device)),
            None,
            None,
            LayerSpec(q.shape[1], q.shape[2], chip.family, activations, False),
        )
        for q in stacks
    )
    experts = PackedExperts(up, down, problem.nonlinearity)
    route = Route(ids.to(device), weights.to(device), None)
    try:
        for plan in best_of_each_path(problem, family_named(chip.family)):
            out = torch.full_like(x, torch.nan, device=device)
            with torch.cuda.device_of(out):
                backend.experts_runner(problem, plan)(x.to(device), route, experts, out)
            if wrong := int((out.cpu() != expected).sum()):
                return _report(f"{wrong} of {out.numel()} results of {plan.path} are wrong")
    except Exception as error:  # from a compiler, a build or a launch: the caller reports it
        return _report(f"{type(error).__name__}: {str(error).strip()[-300:]}")
    return None


def _report(cause: str) -> str:
    return f"the kernels for experts failed their check ({cause}). Please report this: {versions()}"


def _expected(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    stacks: list[codec.MXFP4Tensor],
    problem: ExpertsProblem,
) -> Tensor:
    up, down = map(codec.dequantize, stacks)
    products = (
        reference.stack_product(
            gate_first(up, _INTERMEDIATE).__getitem__, None, problem.activations
        ),
        reference.stack_product(down.__getitem__, None, problem.activations),
    )
    return reference.experts(x, ids, weights, products, problem.nonlinearity)


def _exact_operands() -> tuple[Tensor, Tensor, Tensor, list[codec.MXFP4Tensor]]:
    """Small integers, whose sums are exact. Gates are multiples of 128, where SiLU is ReLU."""
    generator = torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu").float()

    up = integers(-1, 2, _ROUTING.experts, 2 * _INTERMEDIATE, _HIDDEN)
    down = integers(-2, 3, _ROUTING.experts, _HIDDEN, _INTERMEDIATE)
    x = integers(-1, 2, _M, _HIDDEN).bfloat16() * 128
    ids = integers(-1, _ROUTING.experts, _M, _ROUTING.top_k).int()
    return x, ids, integers(1, 4, *ids.shape), [codec.quantize(up), codec.quantize(down)]
