"""Write supported.md from the declarations of the ops, and from the notes below."""

import textwrap
from importlib import import_module
from pathlib import Path

from lazyad.dispatch.replacements import REPLACEMENTS
from lazyad.frontend.origins import load_rules
from lazyad.ops import refusals
from lazyad.ops.declare import INTERCEPTS, UFUNCS
from lazyad.scipy.special.declare import HELD

INTRODUCTION = """\
# Supported functions

This page lists, module by module, the functions that lazyad can differentiate, and those that it
refuses. A *rule* is lazyad's own code for a function. A function that is written in Python needs
none if all that it calls has one, so more works than is listed here: lazyad follows its Python.

```python
import numpy as np
from scipy import stats

import lazyad as la

times, is_censored = np.array([1.2, 0.4, 3.0]), np.array([False, False, True])


def log_likelihood(shape):
    lifetime = stats.gamma(shape, scale=2.0)
    return np.sum(np.where(is_censored, lifetime.logsf(times), lifetime.logpdf(times)))


la.check_grads(log_likelihood, (1.5,))
```

A function or keyword that is not supported raises an error that names it, if a gradient would have
to pass through. Otherwise it just runs, on a replay too. You can
[give it a rule](extending.md) yourself.

NumPy's functions and SciPy's ufuncs work on nodes anywhere. The rest of SciPy, and
numpy.polynomial, work inside a transform or another [scope](programs.md#the-scope).

`python docs/write_supported.py` generates this page. An older NumPy or SciPy lacks a few of its
names.
"""


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def held_arguments():
    names = [f.__name__ for f in HELD if not f.__name__.startswith("_") and f.__name__ != "chndtr"]
    return listed([*names, "polygamma", *(f"spherical_{kind}n" for kind in "jyik")])


# By module: what is said after the list of its rules, and what it refuses, each with a remedy.
NOTES = {
    "numpy": (
        """ndarray's methods and operators work wherever the function of the same name does, and so
        do the methods `reduce`, `accumulate`, `reduceat`, `outer` and `at` of every ufunc.""",
        [(listed(names.split()), why) for why, names in refusals.BY_NAME.items()]
        + [(f"all of `{module}`", why) for module, why in refusals.BY_MODULE.items()],
    ),
    "numpy.linalg": (
        "",
        [
            (
                "vectors at equal values, and eigenvalues of a defective matrix",
                "They have no derivative: see the [conventions](graph.md).",
            ),
            ("a third derivative of `det`", "Use `slogdet`."),
        ],
    ),
    "numpy.fft": ("", []),
    "numpy.emath": ("", []),
    "numpy.lib.stride_tricks": ("", []),
    "numpy.polynomial": (
        "Its functions that evaluate a series, such as `polyval` and `chebval`, run as they are.",
        [],
    ),
    "scipy.special": (
        f"""Each has derivatives of every order in every real argument, except for these, which
        have them in their last argument only: {held_arguments()}. `chndtr` has none in its degrees
        of freedom. The derivatives of the incomplete gamma and beta functions in their shapes come
        from a quadrature, and are right to about 7 digits. Those of `zeta` are NaN below -2.

        These work through their Python: `assoc_laguerre`, `comb`, `factorial`, `ivp`, `jvp`, `kvp`,
        `perm`, `yvp`.""",
        [("any other ufunc, such as `struve` or `sph_harm_y`", "Give it a rule.")],
    ),
    "scipy.linalg": (
        """`eigh` and `eig` take a second matrix too. The banded, tridiagonal and Toeplitz functions
        never make their matrix dense. `logm`, `sqrtm` and `polar` have derivatives also where
        eigenvalues are equal.

        These work through their Python: `block_diag`, `companion`, `coshm`, `diagsvd`,
        `expm_frechet`, `khatri_rao`, `sinhm`, `solve_circulant`, `tanm`.""",
        [
            ("`schur`, `qz`, `hessenberg`, `ldl`, `rq`, `funm`", "Use `eig`, `cholesky` or `qr`."),
            ("`cholesky_banded`, `eig_banded`", "Use `solveh_banded` or `eigh_tridiagonal`."),
            (
                "`qr` with pivoting, `eig` with left vectors, `lu` of an oblong matrix",
                "Leave that out.",
            ),
            (
                """stacks of matrices in the banded solves, the matrix equations, `logm`, `sqrtm`,
                `polar` and `lu`""",
                "Use `vmap`.",
            ),
            ("`scipy.linalg.blas`, `scipy.linalg.lapack`", "Use the functions above."),
        ],
    ),
    "scipy.stats": (
        """Distributions work in general, frozen or not, and so does your own subclass of
        `rv_continuous` or `rv_discrete`. `pdf`, `logpdf`, `pmf`, `logpmf`, `cdf`, `logcdf`, `sf`,
        `logsf`, `ppf` and `isf` have derivatives in the point, the location, the scale and every
        real shape parameter. `stats`, `mean`, `interval` and `entropy` work too. So do the
        densities of `multivariate_normal`, `multivariate_t`, `dirichlet`, `wishart` and
        `gaussian_kde`.

        These work through their Python: `boxcox`, `circmean`, `entropy`, `gmean`, `hmean`,
        `kurtosis`, `sem`, `skew`, `variation`, `wasserstein_distance`, `yeojohnson`, `zscore`.""",
        [
            (
                """`genhyperbolic`, `geninvgauss`, `ksone`, `kstwo`, `kstwobign`, `landau`,
                `levy_stable`, `ncf`,
                `nchypergeom_fisher`, `nchypergeom_wallenius`, `nct`, `studentized_range`,
                `zipfian`""",
                "Their cores are compiled, and have no rule.",
            ),
            (
                """`cdf` and `ppf` of `vonmises`; `pdf` and `cdf` of `tukeylambda`;
                `multivariate_normal.cdf`""",
                "The same.",
            ),
            ("the shapes of `gausshyper`, and `df` of `ncx2`", "Hold them constant."),
            ("`rvs`, in a shape parameter", "Draw uniform numbers, and apply `ppf`."),
        ],
    ),
    "scipy.integrate": (
        "See [Solvers](solvers.md).",
        [
            (
                "`solve_bvp`, `ode`, the `OdeSolver` classes, `tanhsinh`, `cubature`, `nsum`",
                "Use one of those above.",
            ),
            (
                "`quad` with `weight`, in `wvar` or in a limit",
                "Write the weight into the integrand.",
            ),
            ("`full_output` of `nquad`", "Leave it out."),
        ],
    ),
    "scipy.optimize": (
        "See [Solvers](solvers.md).",
        [
            (
                """any other solver, such as `brute`, `differential_evolution`, `linprog`, `nnls`
                or `fmin_l_bfgs_b`""",
                "Give it a gradient with `lazyad.implicit`.",
            ),
            ("fields that come from the iterations, such as `hess_inv`", "Use `lazyad.hessian`."),
            ("`nan_policy` of `curve_fit`", "Select the finite data first."),
        ],
    ),
    "scipy.sparse": (
        """The entries of a sparse matrix may be nodes. Assembly, arithmetic, slicing, products,
        sums and conversions between formats all work, and nothing is made dense. So do `find`,
        `kronsum` and `csgraph.laplacian`. [Its own page](scipy.md) has more on this module and on
        those below.""",
        [
            ("dividing by a sparse matrix, and operations that would fill one", "Use `toarray()`."),
            ("sparse arrays of more than two axes", "Reshape them to two."),
            ("`out=` in a method", "Use the result."),
        ],
    ),
    "scipy.sparse.linalg": (
        """These work too: `LinearOperator`, `aslinearoperator`, `matrix_power`, `norm`. The
        gradient of a solve is that of its solution, and reuses the factorisation.""",
        [
            ("`lsqr`, `lsmr`", "Solve the normal equations with `cg` or `spsolve`."),
            ("`eigs`, `svds`, `lobpcg`", "Use `eigsh`, on a symmetric form of the problem."),
            ("`eigsh` with a `LinearOperator`, `Minv` or `OPinv`", "Pass sparse matrices."),
            ("`expm`, `expm_multiply`", "Use `scipy.linalg.expm`, or `solve_ivp`."),
            ("`callback` of the iterative solvers", "The iterates have no gradient."),
            ("`spilu`, in its matrix", "Use it as a preconditioner."),
            ("the factors that `splu` holds", "Use its `solve`."),
        ],
    ),
    "scipy.interpolate": (
        """These work too, in the points and in the data: `Akima1DInterpolator`, `BSpline`,
        `CubicHermiteSpline`, `CubicSpline`, `InterpolatedUnivariateSpline`, `NdBSpline`,
        `PPoly`, `PchipInterpolator`,
        `RectBivariateSpline`, `RegularGridInterpolator`, `interp1d`, `interpn`,
        `pchip_interpolate`, `splder`, `splev`, `splint`, `splrep`.""",
        [
            ("a smoothing spline, in its data", "Pass `s=0`, or use `make_lsq_spline`."),
            ("`splrep` with `task`, `t`, `full_output` or `per`", "Use `make_interp_spline`."),
            ("the `roots` of a spline", "Use `brentq`."),
            ("`BPoly`, `griddata`", "Their cores are compiled, and have no rule."),
        ],
    ),
    "scipy.fft": ("", [("a transform with a `plan`", "Leave it out.")]),
    "scipy.signal": (
        """These work too: `convolve`, `convolve2d`, `correlate`, `correlate2d`, `decimate`,
        `detrend`, `fftconvolve`, `filtfilt`, `freqz`, `hilbert`, `oaconvolve`, `periodogram`,
        `resample`, `resample_poly`,
        `savgol_filter`, `sosfiltfilt`, `welch`.""",
        [("`upfirdn` with a padding other than zeros", "Pad the signal first.")],
    ),
    "scipy.ndimage": (
        """The linear filters work, such as `convolve`, `correlate`, `correlate1d`,
        `gaussian_filter`, `laplace`, `sobel`, `spline_filter1d` and `uniform_filter`. So do
        `affine_transform`, `map_coordinates`, `rotate`, `shift` and `zoom`.""",
        [
            ("`median_filter`, and the other filters that are not linear", "Give them a rule."),
            ("`geometric_transform`", "Use `map_coordinates`."),
            ("a result of integers", "Convert the input to float."),
        ],
    ),
    "scipy.spatial.distance": (
        "These work too: `cityblock`, `cosine`, `euclidean`, and `scipy.spatial.distance_matrix`.",
        [("a metric that counts, such as `hamming`", "Pass a function of two points.")],
    ),
    "scipy.spatial.transform": ("`Rotation` and `Slerp` work with SciPy 1.17 or later.", []),
}
# These have a rule that only raises, or are another module's.
LEFT_OUT = {
    "scipy.sparse.linalg": "eigs expm expm_multiply lobpcg lsmr lsqr svds",
    "scipy.spatial.distance": "norm rel_entr",
}


def supported():
    """Return, by module, the public names that have a rule."""
    groups = {}
    for name in NOTES:
        load_rules(name)
        module = import_module("numpy.lib.scimath" if name == "numpy.emath" else name)
        declared = {*map(id, (*INTERCEPTS, *UFUNCS)), *(REPLACEMENTS if "scipy" in name else ())}
        found = {n for n, f in vars(module).items() if id(f) in declared and n[0] != "_"}
        groups[name] = found - set(LEFT_OUT.get(name, "").split())
    return groups


def section(title, names, note, refused):
    paragraphs = [listed(names), *note.split("\n\n")]
    parts = [
        textwrap.fill(" ".join(p.split()), 100, break_on_hyphens=False) for p in paragraphs if p
    ]
    if refused:
        rows = [
            f"| {' '.join(what.split())} | {why[0].upper()}{why[1:].rstrip('.')}. |"
            for what, why in refused
        ]
        parts.append("\n".join(["| Refused | Reason, or remedy |", "|---|---|", *rows]))
    return "\n\n".join([f"## {title}", *parts]) + "\n"


if __name__ == "__main__":
    sections = [section(title, names, *NOTES[title]) for title, names in supported().items()]
    Path(__file__).with_name("supported.md").write_text("\n".join([INTRODUCTION, *sections]))
