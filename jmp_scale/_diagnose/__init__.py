"""Where an overflow is born, what ranges a model uses, and what each policy costs."""
