"""Master weights and narrow moments. Their classes stay in `state.py`, which pickles name."""
