"""Fused GPU kernels, in Triton. They follow the CPU kernels pass for pass."""
