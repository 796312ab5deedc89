"""Computing attention, or a head with its loss, a few rows at a time.

Both make a large matrix with a matmul and then reduce it. Its *rows* are the queries or the tokens,
and its *keys* are the columns that the softmax runs over: the keys or the vocabulary. The user's
own equations are run on each block of rows, so the meaning stays what it was.

- `choose` is the entry point. It takes the `candidates` in a body's `graph`.
- `region` finds the equations that hold the matrix, following it with `axes`, and writes them as a
  `program` that can run on any block.
- `attention` picks the blocks. It skips the keys that `bounds` and `inputs` prove to be masked.
- `standard` recognises the attention that one of the platforms' `kernels` can run.
- `fused` puts the result together for the `primitive`, which loops over the `blocks`.
"""
