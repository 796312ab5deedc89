"""Rewrites the matmuls of a float32 program to take reduced-precision operands."""
