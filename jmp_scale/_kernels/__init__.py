"""What runs a fused region: cuDNN, splash attention or the portable blocks."""
