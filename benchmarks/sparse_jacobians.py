"""What a sparse Jacobian costs beside the compiled value, and a bundle adjustment with no pattern.

It exits with an error if the stencil's Jacobian takes over 20 values, or if the fit fails.
"""

import sys
import time

import numpy as np
from timing import microseconds, peak_kilobytes

import lazyad as la

SIDE, CAMERAS, POINTS, VIEWS, NOISE = 317, 50, 6000, 5, 0.5


def laplacian(u):
    v = np.pad(u, 1)
    return v[2:, 1:-1] + v[:-2, 1:-1] + v[1:-1, 2:] + v[1:-1, :-2] - 4 * u


def bratu(u):
    return laplacian(u) * SIDE**2 + 6 * np.exp(u)


def porous_medium(u):
    return laplacian(u**2) * SIDE**2 + 1


def stencil(residual):
    u = np.random.default_rng(0).random((SIDE, SIDE))
    value, slopes = la.jit(residual), la.jit(la.jacobian(residual, sparse=True))
    start = time.perf_counter()
    matrix = slopes(u)
    first = time.perf_counter() - start
    assert np.allclose(matrix @ u.ravel(), la.jvp(residual, (u,), (u,))[1].ravel())
    one, whole = microseconds(lambda: value(u)), microseconds(lambda: slopes(u))
    print(
        f"{residual.__name__}: {u.size} unknowns, {matrix.nnz} entries, first call {first:.2f} s, "
        f"value {one:.0f} us, Jacobian {whole:.0f} us, which is {whole / one:.1f} values"
    )
    return whole / one <= 20


def projected(cameras, points):
    """A camera is a rotation vector, a translation, a focal length and a radial distortion."""
    angle = np.linalg.norm(cameras[:, :3], axis=1, keepdims=True)
    axis, cos = cameras[:, :3] / angle, np.cos(angle)
    along = np.sum(points * axis, axis=1, keepdims=True) * axis
    seen = cos * points + np.sin(angle) * np.cross(axis, points) + (1 - cos) * along
    seen = seen + cameras[:, 3:6]
    image = seen[:, :2] / seen[:, 2:]
    return image * cameras[:, 6:7] * (1 + cameras[:, 7:] * np.sum(image**2, axis=1, keepdims=True))


def misfit(params, camera_of, point_of, pixels):
    return projected(params["cameras"][camera_of], params["points"][point_of]) - pixels


def bundle_adjustment():
    rng = np.random.default_rng(0)
    spread = np.array([0.3, 0.3, 0.3, 1, 1, 1, 20, 0.01])
    cameras = np.array([0, 0, 0, 0, 0, 10, 500, 0]) + spread * rng.normal(size=(CAMERAS, 8))
    points = rng.normal(size=(POINTS, 3))
    point_of = np.arange(POINTS).repeat(VIEWS)
    camera_of = np.argsort(rng.random((POINTS, CAMERAS)))[:, :VIEWS].ravel()
    pixels = rng.normal(projected(cameras[camera_of], points[point_of]), NOISE)
    guess = {"cameras": rng.normal(cameras, spread / 20), "points": rng.normal(points, 0.05)}
    start = time.perf_counter()
    fit = la.optimize.least_squares(
        misfit, guess, (camera_of, point_of, pixels), x_scale="jac", ftol=1e-4
    )
    rows, columns = fit.jac.shape
    noise = np.sqrt(2 * fit.cost / (rows - columns))
    print(
        f"bundle adjustment: {len(pixels)} observations, {columns} unknowns, {fit.njev} Jacobians, "
        f"{time.perf_counter() - start:.1f} s, {peak_kilobytes() / 1e3:.0f} MB, "
        f"misfit {noise:.3f} pixels for a noise of {NOISE}"
    )
    return fit.success and noise < 1.05 * NOISE


if __name__ == "__main__":
    sys.exit(not all([stencil(bratu), stencil(porous_medium), bundle_adjustment()]))
