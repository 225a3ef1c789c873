"""Experts on the CPU: the dense layer's two paths, which pick their own tiles."""

from dataclasses import replace

from mxfp4_linear.planning import cpu
from mxfp4_linear.planning.experts import load
from mxfp4_linear.planning.experts_problem import Projection
from mxfp4_linear.planning.problem import Plan


class CpuPlanner:
    paths = dict.fromkeys((cpu.NATIVE, cpu.TORCH), 0.0)

    def tiles(self, projection: Projection, path: str) -> list[Plan]:
        return [Plan(path)] if cpu.allows(projection.dense, Plan(path)) else []

    def cost(self, projection: Projection, path: str, tile: Plan) -> float:
        reached = load.experts_reached(projection)
        rows = round(load.pairs_here(projection) / reached)
        return reached * cpu.cost(replace(projection.dense, m=rows), tile)


PLANNER = CpuPlanner()
