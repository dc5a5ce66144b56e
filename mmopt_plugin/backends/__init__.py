"""Private. What runs an algorithm's rule: plain torch, Numba on the CPU, or Triton on a GPU.

These words have one meaning each, here and in the engine:

- A *block* is the elements that share one quantisation scale.
- A *tile* is the rows of a tensor that one CPU task or GPU program handles.
- A *chunk* is the part of a tile that a GPU program holds at once.
- A *pass* is one read of the tensors between two reductions.
- A *round* is the few matrices that a rule's matrix function, such as Newton-Schulz, takes together.

A kernel alternates passes and *decisions*. A pass runs on each tile and leaves partial sums, which are added
in tile order, so that results never depend on scheduling. A decision runs once for each tensor, and turns the
totals into the factors of the next pass.
"""
