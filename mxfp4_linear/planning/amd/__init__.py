"""What the gfx950 and gfx942 planners know: the chips, and a module for each GEMM kernel."""
