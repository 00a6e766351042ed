"""The forms that a program takes inside the compiler, from tensors down to kernels."""
