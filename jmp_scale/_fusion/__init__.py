"""Attention and losses that never hold their whole matrix.

`choose` is the way in. It goes through these steps for one body:

- `candidates` finds the softmaxes after matmuls, and `region` the equations around each.
- `builder` writes a region as a `program` that runs on any block of rows.
- For `attention`, `routes` picks the blocks and the kernels. `skipping` leaves out the keys that
  `bounds` proves to be masked. `standard` proves what `kernels` can compute, from the `layouts`
  and the `logits`.
- A `loss` is cut into chunks. If `tails` finds that it ends in a weighted sum, `at_once` computes
  its gradients with its value.
- `fused` puts the result together for the primitive in `_kernels`.
"""
