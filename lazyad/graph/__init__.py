"""Nodes, their cache, guards and the backward sweep. No particular op is known here."""
