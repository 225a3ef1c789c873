"""A compiler pass that replaces each producer and the linear op after it with one fused op."""

import inspect
import operator
from collections import Counter
from typing import Any

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.logger import init_logger

from mxfp4_linear.backends import packed
from mxfp4_linear.integrations.serving import NAME
from mxfp4_linear.integrations.serving.options import read_options
from mxfp4_linear.integrations.vllm import producers
from mxfp4_linear.integrations.vllm.producers import CAST, Producer, producer_of, value
from mxfp4_linear.ops import fused

logger = init_logger(f"vllm.{NAME}")
_HOOK = "post_grad_custom_post_pass"


def install(vllm_config: Any) -> None:
    hooks = vllm_config.compilation_config.inductor_compile_config
    is_installed = isinstance(hooks.get(_HOOK), FusionPass)
    if not is_installed and read_options(vllm_config.additional_config).fuse:
        hooks[_HOOK] = FusionPass(hooks.get(_HOOK))


class FusionPass(InductorPass):
    def __init__(self, earlier: Any = None) -> None:
        self.earlier = earlier  # the operator's own pass, since vLLM has room for only one

    def uuid(self) -> Any:
        sources = [inspect.getsource(part) for part in (producers, FusionPass, _fuse)]
        return self.hash_dict({"ours": sources, "earlier": self.earlier and self.earlier.uuid()})

    def __call__(self, graph: Graph) -> None:
        if self.earlier is not None:
            self.earlier(graph)
        fusions: Counter[str] = Counter()
        target = torch.ops.mxfp4_linear.linear.default
        for linear in graph.find_nodes(op="call_function", target=target):
            if _gains_from_fusion(linear) and (made := producer_of(linear.args[0])):
                _fuse(graph, linear, made)
                fusions[made.kind if made.residual is None else f"add_{made.kind}"] += 1
        if fusions:
            stable_topological_sort(graph)
            graph.eliminate_dead_code()
            logger.info("%s fused into linear layers: %s", NAME, dict(sorted(fusions.items())))


def _gains_from_fusion(linear: Any) -> bool:
    """On a GPU even unquantized activations gain, as the GEMM starts while the producer runs."""
    weight = packed.unflatten(*linear.args[1:])
    is_plain = weight.transform is None and weight.spec.activations == "bf16"
    return value(linear).is_cuda or not is_plain


def _fuse(graph: Graph, linear: Node, made: Producer) -> None:
    def call(target: Any, *arguments: Any) -> Node:
        node = graph.call_function(target, arguments)
        with value(linear).fake_mode:
            node.meta["val"] = target(*torch.fx.node.map_arg(arguments, value))
        return node

    with graph.inserting_before(linear):
        producer = made.x, made.residual, made.weight, made.bias, made.eps, made.kind
        both = call(fused.linear, *producer, *linear.args[1:])
        y = call(operator.getitem, both, 0)
        if value(y).dim() != value(linear).dim():
            y = call(torch.ops.aten.reshape.default, y, [-1, value(y).shape[-1]])
        if made.summed is not None:
            summed = call(operator.getitem, both, 1)
            if value(summed).dtype != value(made.summed).dtype:
                summed = call(CAST, summed, value(made.summed).dtype)
            made.summed.replace_all_uses_with(summed)
    linear.replace_all_uses_with(y)
    graph.erase_node(linear)
