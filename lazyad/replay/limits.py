"""Where compiling stops being worth it."""

#: A trace takes about 600 bytes per node.
LARGEST_GRAPH = 3_000_000
#: Arrays and floats in the arguments of one jitted call.
MOST_ARGUMENTS = 10_000
#: Plans that one jitted function keeps: in all, and for arguments of the same kind.
MOST_VERSIONS, MOST_BRANCHES = 64, 16
