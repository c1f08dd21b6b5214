"""Every feature on models that it was not tuned for, beside PyTorch's best setting and the floor."""
