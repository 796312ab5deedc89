"""What the backward pass keeps, recomputes or fetches from the host, and the search for that."""
