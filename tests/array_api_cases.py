"""SciPy's own array-API functions on nodes. test_scipy.py runs this with SCIPY_ARRAY_API=1."""

import numpy as np
import pytest
from helpers import assert_differentiates, mix
from scipy import cluster, fft, integrate, optimize, signal, special, stats
from scipy.spatial.transform import RigidTransform, Rotation

CASES = {
    "rosen": optimize.rosen,
    "rosen_der": optimize.rosen_der,
    "rosen_hess": optimize.rosen_hess,
    "trapezoid": lambda x: integrate.trapezoid(x, x * x),
    "cumulative_trapezoid": lambda x: integrate.cumulative_trapezoid(x, initial=0),
    "cumulative_simpson": lambda x: integrate.cumulative_simpson(x, dx=0.3),
    "romb": lambda x: integrate.romb(x[:5]),
    "logsumexp": lambda x: special.logsumexp(x),
    "softmax": lambda x: special.softmax(x),
    "log_softmax": lambda x: special.log_softmax(x),
    "erf": lambda x: special.erf(x),
    "gammaln": lambda x: special.gammaln(x),
    "skew": stats.skew,
    "kurtosis": stats.kurtosis,
    "moment": lambda x: stats.moment(x, 3),
    "gmean": stats.gmean,
    "hmean": stats.hmean,
    "pmean": lambda x: stats.pmean(x, 1.5),
    "sem": stats.sem,
    "variation": stats.variation,
    "zscore": stats.zscore,
    "gzscore": stats.gzscore,
    "entropy": stats.entropy,
    "tvar": stats.tvar,
    "circmean": stats.circmean,
    "circvar": stats.circvar,
    "kstat": lambda x: stats.kstat(x, 3),
    "describe": lambda x: stats.describe(x).variance,
    "pearsonr": lambda x: stats.pearsonr(x, np.sin(3 * x)).statistic,
    "ttest_1samp": lambda x: stats.ttest_1samp(x, 1.0).pvalue,
    "boxcox_llf": lambda x: stats.boxcox_llf(0.5, x),
    "fftconvolve": lambda x: signal.fftconvolve(x, x[:3]),
    "hilbert": lambda x: np.abs(signal.hilbert(x)),
    "resample": lambda x: signal.resample(x, 4),
    "rfft": lambda x: np.abs(fft.rfft(x)),
    "whiten": lambda x: cluster.vq.whiten(x.reshape(4, 2)),
    "from_rotvec": lambda x: Rotation.from_rotvec(x[:3]).as_matrix(),
    "apply": lambda x: Rotation.from_quat(x[:4]).apply(x[4:7]),
    "from_euler": lambda x: Rotation.from_euler("xyz", x[:3]).as_rotvec(),
    "rigid": lambda x: RigidTransform.from_exp_coords(x[:6]).as_matrix(),
}


@pytest.mark.parametrize("name", CASES)
def test_differentiates_as_it_stands(name):
    f = CASES[name]
    points = np.random.default_rng(0).uniform(0.3, 1.4, (2, 8))
    assert_differentiates(lambda x: mix(f(x) / 100), *points)
