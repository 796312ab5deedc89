"""Checks numerics, times the workloads and judges `estimate`, on the device that is present.

`python -m benchmarks.accelerator [PART...]` needs no network. Each part has a process of its own,
so that JAX and torch never share the card's memory, and a slow part can be stopped in time.
"""
