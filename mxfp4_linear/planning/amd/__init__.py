"""What the gfx950 and gfx942 planners know: the chips, our Triton tiles, and aiter's ASM tiles."""
