"""Any GPU that Triton supports, and weights that a faster backend cannot take exactly."""

import torch
from torch import Tensor

from mxfp4_linear.backends import experts, steps
from mxfp4_linear.backends.base import Backend, ExpertsRunner, Feed, Runner
from mxfp4_linear.backends.launch import Kernel
from mxfp4_linear.backends.packed import PackedWeight
from mxfp4_linear.kernels.portable import EXPERT_KERNELS, Form, portable_kernel, read_plain_tile
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.experts_problem import ExpertsPlan, ExpertsProblem, Projection
from mxfp4_linear.planning.problem import ceil_div
from mxfp4_linear.planning.staging import bf16_terms, staged_width
from weight_tools.layouts import plain


class PortableBackend(Backend):
    def dequantize(self, codes: Tensor, scales: Tensor, n: int, k: int) -> Tensor:
        out = codes.new_empty(n, k, dtype=torch.float32)
        if not codes.is_meta:
            steps.dequantizer(read_plain_tile, n, k)(codes, scales, out)
        return out

    def runner(self, problem: Problem, plan: Plan) -> Runner:
        return steps.staging_to_bf16(problem, self.feed(problem, plan).gemm)

    def experts_runner(self, problem: ExpertsProblem, plan: ExpertsPlan) -> ExpertsRunner:
        return experts.runner(problem, plan, _projector)

    def feed(self, problem: Problem, plan: Plan) -> Feed:
        tiles = ceil_div(problem.m, plan.block_m) * ceil_div(problem.n, plan.block_n)
        kernel = Kernel(
            portable_kernel,
            (tiles * plan.split_k,),
            N=problem.n,
            K=problem.k,
            WIDTH=staged_width(problem),
            TERMS=bf16_terms(problem),
            BM=plan.block_m,
            BN=plan.block_n,
            BK=plan.block_k,
            SPLIT=plan.split_k,
            num_warps=plan.warps,
            num_stages=plan.stages,
        )
        gemm = steps.summing_splits(problem, plan, lambda *operands: kernel(*operands, problem.m))
        return steps.bf16_feed(problem, gemm)


def _projector(projection: Projection, path: str, tile: Plan) -> experts.Project:
    dense = projection.dense
    form, stage = Form(staged_width(dense), bf16_terms(dense)), steps.stager(dense)
    gemm = experts.gemm_kernel(EXPERT_KERNELS, plain, projection, path, tile, FORM=form)

    def project(x: Tensor, weight: PackedWeight, out: Tensor, *schedule: Tensor | None) -> None:
        staged = stage(x, weight.transform)
        gemm(staged, *experts.operands(weight, out), *schedule, dense.m)

    return project


BACKEND = PortableBackend()
