"""From a graph to a plan that replays it natively. docs/compiler.md follows a function through it.

lowering/ makes the tensors of ir/, passes/ turn those into steps, and cpu/ or cuda/ prints them.
"""
