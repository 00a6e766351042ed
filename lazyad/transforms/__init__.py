"""Functions from functions: grad, jit and their kin."""
