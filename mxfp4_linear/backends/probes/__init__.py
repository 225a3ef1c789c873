"""Operands of any size that have one exact answer, to tell whether a kernel is right.

They are small integers, whose fp32 sums are exact in any order. Their rows repeat with a prime
period. So the answer is a small table that the CPU works out, and yet a kernel that is off by any
number of tiles reads different values.
"""
