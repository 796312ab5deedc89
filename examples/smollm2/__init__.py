"""Fine-tunes SmolLM2-135M-Instruct in Flax NNX. docs/fine-tuning.md is the guide."""
