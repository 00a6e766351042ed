"""The rules for SciPy, by subpackage. Each is loaded when a scope first calls into that one."""
