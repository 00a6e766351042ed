"""Cross entropies. Each takes logits, and gives a loss per example."""

from typing import Any

import numpy as np

from lazyad.errors import LazyadError, located
from lazyad.library import public
from lazyad.nn.activations import floats, log_softmax, softplus
from lazyad.ops.arithmetic import cast
from lazyad.ops.chain import times
from lazyad.ops.joining import as_array
from lazyad.ops.markers import checked


class LabelError(LazyadError, ValueError, IndexError):
    """A label names no class."""


def _bad_label(cause: str) -> Exception:
    return LabelError(located(cause, "Number the classes from 0."))


def _targets_for(logits: Any, targets: Any) -> Any:
    # Broadcasting (n, 1) against (n,) would give a loss that looks right and is not.
    if (targets := as_array(targets)).shape != logits.shape:
        raise ValueError(f"targets of shape {targets.shape} do not fit logits of {logits.shape}")
    return targets if targets.dtype.kind == "f" else cast(targets, logits.dtype)


@public
def sigmoid_cross_entropy(logits: Any, targets: Any) -> Any:
    """Return the loss of each logit against a target between 0 and 1."""
    targets = _targets_for(logits := floats(logits), targets)
    is_high = logits >= 0
    # The second term is small, and would be lost if it were added to the logit first.
    linear = times(np.where(is_high, 1 - targets, -targets), logits)
    return linear + softplus(np.where(is_high, -logits, logits))


@public
def softmax_cross_entropy(logits: Any, targets: Any, axis: int = -1) -> Any:
    """Return the loss against probabilities of the classes, which lie along `axis`."""
    targets = _targets_for(logits := floats(logits), targets)
    return -np.sum(times(targets, log_softmax(logits, axis)), axis)


@public
def sparse_softmax_cross_entropy(logits: Any, labels: Any, axis: int = -1) -> Any:
    """Return the loss against the number of each example's class."""
    logits, labels = np.moveaxis(floats(logits), axis, -1), as_array(labels)
    if labels.dtype.kind not in "iu":
        raise TypeError(f"labels must be integers, and not {labels.dtype}")
    if labels.shape != logits.shape[:-1]:
        raise ValueError(f"labels of shape {labels.shape} do not fit {logits.shape[:-1]} examples")
    classes = logits.shape[-1]
    cause = f"a label is out of range for {classes} classes"
    labels = checked(labels, (labels < 0) | (labels >= classes), _bad_label, cause)
    is_chosen = labels[..., None] == np.arange(classes)
    return -np.sum(np.where(is_chosen, log_softmax(logits), 0), -1)
