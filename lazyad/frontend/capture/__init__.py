"""Capturing Python's loops and branches as regions of the graph.

Rewritten code stops at each loop, and at each branch on a node (`entries`). To capture one, an
`interpreter` runs its syntax tree on nodes that have no values: a loop's body once, for any step,
and a branch on both sides. Each store is noted in a `journal` and undone, so the stores of a body
show what the loop carries. Only when the region has been computed does the real state change.
Whatever is not understood ends the capture, and Python then runs the code as it is written.
"""
