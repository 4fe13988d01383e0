"""The tuner, which times on the user's Mac the kernels whose speed depends on the chip."""
