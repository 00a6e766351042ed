"""The CPU time that the first gradient through a large package adds to a plain call.

    python benchmarks/first_gradient.py

Each case runs in a new process, so that it pays for rewriting the package's functions.
"""

import argparse
import importlib
import subprocess
import sys
import time

import numpy as np

import lazyad as la

T = np.linspace(0.05, 4, 40)
CASES = {
    "pandas": lambda pd, k: pd.Series(np.exp(-k * T)).rolling(5).mean().groupby(T > 2).std().sum(),
    "xarray": lambda xr, k: np.exp(-k * xr.DataArray(T, dims="t")).diff("t").std().data,
    "astropy.modeling.models": lambda models, k: np.sum(models.Gaussian1D(2.0, 1.5, k)(T)),
    "astropy.cosmology": lambda lib, k: np.sum(lib.FlatLambdaCDM(70, k).distmod(T).value),
    "sklearn.metrics": lambda metrics, k: metrics.mean_squared_error(T, np.exp(-k * T)),
    "scipy.stats": lambda stats, k: np.sum(stats.skewnorm(k, scale=2).logpdf(T)),
}


def seconds(function):
    start = time.process_time()
    function(0.3)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", nargs="?", choices=CASES)
    name = parser.parse_args().package
    if name is None:
        for name in CASES:
            subprocess.run([sys.executable, __file__, name], check=True)
        return
    module = importlib.import_module(name)

    def loss(k):
        return CASES[name](module, k)

    seconds(loss)
    plain, first, second = seconds(loss), seconds(la.grad(loss)), seconds(la.grad(loss))
    print(f"{name:26} plain {plain:.4f} s, first gradient {first:.3f} s, second {second:.4f} s")


if __name__ == "__main__":
    main()
