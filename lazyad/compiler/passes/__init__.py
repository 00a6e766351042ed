"""From tensors to kernels on planned memory, one pass to a module."""
