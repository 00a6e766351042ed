"""From a graph to a plan that replays it natively.

lowering -> tensors -> placement -> assignments -> fusion -> tiling -> kernels -> cpu or cuda
"""
