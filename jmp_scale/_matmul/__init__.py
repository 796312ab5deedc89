"""The primitive that replaces a matmul, the operations that it covers, and its backends."""
