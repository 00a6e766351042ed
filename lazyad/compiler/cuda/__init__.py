"""Printing kernels as CUDA C++, and replaying them as CUDA graphs."""
