"""One of each kind of object that lazyad pickles.

`python samples.py format_N` stores them in that folder. Do so when the format changes, and never
change the files of a format that has been released. Format 1 is that of version 0.1.0.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import lazyad as la

X = np.array([[0.3, -1.2, 0.8], [1.5, 0.1, -0.4]])


def leaves():
    return {
        "variable": la.Variable(X, "x", grad=2 * X),
        "parameter": la.Parameter(np.float32([1, 2]), "w"),
        "complex": la.Variable(1 + 2j),
        "fixed": la.Variable([1, 2], requires_grad=False),
        "empty": la.Variable(None, "empty"),
        "constant": la.constant(X > 0, "mask"),
    }


def train(optimiser, model):
    for _ in range(3):
        np.sum((X @ model["w"] + model["b"] - 1) ** 2).backward()
        optimiser.step()
    return optimiser, model


def optimisers():
    def trained(kind, **settings):
        model = {"w": la.Parameter(np.ones(3)), "b": la.Parameter(0.5)}
        return train(kind(model, **settings), model)

    return {
        "sgd": trained(la.optimize.SGD, lr=0.05),
        "momentum": trained(la.optimize.SGD, lr=0.02, momentum=0.9),
        "adam": trained(la.optimize.Adam, lr=0.1, betas=(0.8, 0.9), eps=1e-3),
    }


def functions():
    """With arguments for each."""
    return {
        "grad": (la.grad(np.dot, 1), (X[0], X[1])),
        "value_and_grad": (la.value_and_grad(np.dot, argnums=(0, 1)), (X[0], X[1])),
        "aux": (la.grad(np.divmod, has_aux=True), (7.0, 2.0)),
        "jacobian": (la.jacobian(np.cumprod), (X[0],)),
        "hessian": (la.hessian(np.prod), (X[0],)),
        "vmap": (la.vmap(np.outer, in_axes=(0, None), out_axes=2), (X, X[0])),
        "checkpoint": (la.checkpoint(np.sin), (X,)),
        "jit": (la.jit(np.round, static_argnums=1), (X, np.int64(0))),
        "nested": (la.jit(la.vmap(la.grad(np.prod))), (X,)),
    }


KINDS = {kind.__name__: kind for kind in (leaves, optimisers, functions)}

if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    for name, make in KINDS.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(make(), protocol=4))
