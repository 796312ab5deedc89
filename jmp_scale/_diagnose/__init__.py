"""Where an overflow starts, what ranges a model uses, and what each policy costs."""
