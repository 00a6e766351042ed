"""From the nodes of a graph to tensors."""
