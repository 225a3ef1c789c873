"""How each device family keeps an [N, K] weight in memory.

A layout is a module with `shuffle(q) -> (codes, scales)` and its exact inverse
`unshuffle(codes, scales, n, k) -> MXFP4Tensor`. Padding decodes to zeros.
"""
