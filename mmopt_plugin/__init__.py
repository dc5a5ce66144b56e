"""Fused, memory-light optimizers for PyTorch, mmengine and mmcv."""
