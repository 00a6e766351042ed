"""Losses on data that outgrows one machine. Dask does the scheduling and the retries."""

from lazyad.dask.losses import value_and_grad

__all__ = ["value_and_grad"]
