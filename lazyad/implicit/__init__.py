"""Gradients for a solver of your own, from the equations that its result satisfies."""

from lazyad.implicit.custom import custom_fixed_point, custom_minimum, custom_root

__all__ = ["custom_fixed_point", "custom_minimum", "custom_root"]
