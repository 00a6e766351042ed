"""Where compiling stops being worth it."""

#: A trace takes about 600 bytes per node.
LARGEST_GRAPH = 3_000_000
#: Arrays and floats in the arguments of one jitted call.
MOST_ARGUMENTS = 10_000
#: Plans that one jitted function keeps: in all, and for arguments of the same kind.
MOST_VERSIONS, MOST_BRANCHES = 64, 16
#: How often plans may decline what eager mode then computes, before their owner gives them up.
MOST_FALSE_ALARMS = 16
#: A region that makes fewer calls than this is over long before it could be compiled.
LEAST_REGION_CALLS = 1000
#: How many of the latest regions keep their workspaces, which may hold large tapes.
MOST_WORKSPACES = 4
#: Where warnings are errors, a plan with up to so many elementwise calls checks each of them.
MOST_CHECKED_CALLS = 100
