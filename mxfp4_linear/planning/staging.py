"""What a GEMM that multiplies bf16 or E4M3 needs done to its activations first."""

from mxfp4_linear.planning.problem import Problem, ceil_div

_BF16_TERMS = {"bfloat16": 1, "float16": 2, "float32": 3}


def bf16_terms(problem: Problem) -> int:
    """How many bf16 numbers add up to one activation exactly. Quantized ones fit in one."""
    return _BF16_TERMS[problem.dtype] if problem.activations == "bf16" else 1


def needs_staging(problem: Problem) -> bool:
    """False when the GEMM can read x as it is, in aligned 16-byte pieces."""
    is_plain = problem.activations == "bf16" and not problem.transform_block
    return not (is_plain and problem.dtype == "bfloat16" and problem.k % 8 == 0)


def staged_width(problem: Problem) -> int:
    """The length of the rows that the GEMM reads."""
    return ceil_div(problem.k, 8) * 8


def e4m3_width(problem: Problem) -> int:
    """The same for Hopper's FP8 cores."""
    return ceil_div(problem.k, 16) * 16
