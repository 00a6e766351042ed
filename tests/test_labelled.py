"""pandas, xarray, pint and astropy mean the same under a transform as in a plain call."""

import math

import astropy.units as u
import numpy as np
import pandas as pd
import pint
import pytest
import xarray as xr
from helpers import is_compiled, versions
from numpy.testing import assert_allclose

import lazyad as la

rng = np.random.default_rng(0)
N = 9
POINTS = rng.uniform(0.5, 2, (2, N))
LABELS = list("ihgfedcba")
DATA = pd.Series(rng.uniform(1, 2, N), LABELS, name="y")
GAPPY = DATA.where(np.arange(N) % 4 != 1)
KEYS = pd.Series(["p", "q", "p", "p", "q", None, "p", "q", "p"], LABELS)
TABLE = pd.DataFrame({"t": np.linspace(0, 2, N), "y": GAPPY, "n": np.arange(N) % 3}, LABELS)
DATES = pd.to_datetime("2020-01-01") + pd.to_timedelta([0, 1, 2, 4, 5, 8, 9, 10, 15], "D")


def column(x):
    """A Series with gaps that depends on x."""
    return x * GAPPY


def frame(x):
    return TABLE.assign(a=column(x), b=x**2)


def groups(x):
    return column(x).groupby(KEYS)


def dated(x):
    return column(x).set_axis(DATES)


def set_column(x):
    table = TABLE.copy()
    table["a"] = x
    table["k"] = x[0]
    table["a"] += x[1] * table["y"]
    table.t = table.t * x[2]
    table[["c", "d"]] = np.stack([x, x**2], 1)
    table.insert(0, "e", np.sin(x))
    return table


def set_cells(x):
    table = TABLE.copy()
    table.loc["c", "t"] = x[0]
    table.loc[table.n == 1, "y"] = x[:3]
    table.iloc[0, 0] = x[4]
    table.at["a", "y"] = x[5]
    table.loc[table.n > 0, "new"] = x[6]
    table.loc[:, "whole"] = x
    return table


def set_items(x):
    series = DATA.copy()
    before = series[:]
    series["c"] = x[0]
    series[series.index > "g"] = x[1:3]
    copy = series.copy()
    copy.iloc[0] = 7.0
    series *= x
    series["z"] = x[3]
    return pd.concat([before, series, copy])


def array_plus_series(x):
    total = np.zeros(N)
    alias = total
    total += column(x)
    return total.sum() + alias[0]


def methods(make, names, *args):
    return [lambda x, name=name: getattr(make(x), name)(*args) for name in names.split()]


PANDAS = [
    # Arithmetic and alignment
    lambda x: x[0] * DATA - DATA.sort_values(),
    lambda x: column(x).iloc[2:] / column(x).iloc[:-3],
    lambda x: np.exp(-column(x)) ** x[1] + 1,
    lambda x: np.maximum(column(x), DATA.sort_index()),
    lambda x: np.arctan2(x, DATA),
    lambda x: abs(-column(x)) % 0.7 + column(x) // 0.7,
    lambda x: x[0] * TABLE + x[:3],
    lambda x: x.reshape(3, 3) * TABLE.iloc[:3] - x[:3, None],
    lambda x: frame(x) - frame(x).mean(),
    lambda x: np.hypot(frame(x), frame(x) + 1),
    lambda x: np.log1p(frame(x)),
    lambda x: TABLE.mul(x, axis=0).sub(column(x), axis="index"),
    lambda x: DATA.mul(x[0]).add(column(x), fill_value=0).rsub(x),
    lambda x: (column(x) > 2) * column(x),
    lambda x: ((column(x) > 1) & ~(column(x) > 3)).sum() * x[0],
    lambda x: pd.Series(x[0] * pd.Index(np.arange(N))),
    lambda x: x[0] * DATA.astype("float32").astype("Float64").to_numpy(float),
    lambda x: TABLE[["t", "n"]] @ x[:2],
    lambda x: frame(x)[["b", "t"]].dot(pd.Series(x[:2], ["t", "b"])),
    lambda x: x @ TABLE[["t", "n"]],
    lambda x: x @ DATA + DATA @ x + (x * DATA) @ DATA.sort_index(),
    array_plus_series,
    # Making and writing
    lambda x: pd.Series(x, LABELS, name="x"),
    lambda x: pd.Series([x[0], 2, None, x[1]], dtype=float),
    lambda x: pd.Series({"a": x[0], "b": np.nan, "c": x[1]}).mean(),
    lambda x: pd.Series(x[0], LABELS),
    lambda x: pd.DataFrame({"a": x, "b": DATA, "c": x[0], "d": list(x)}),
    lambda x: pd.DataFrame(x.reshape(3, 3), columns=list("abc")),
    lambda x: pd.DataFrame([{"a": x[0], "b": 1}, {"a": x[1], "c": x[2]}]),
    lambda x: pd.DataFrame([x[:3], x[3:6]]),
    lambda x: TABLE.assign(a=lambda t: math.sin(x[0]) * t.y),
    set_column,
    set_cells,
    set_items,
    # Selecting and arranging
    lambda x: column(x)["c"] + column(x).iloc[-1] + frame(x).at["a", "b"],
    lambda x: column(x)[column(x) > 1.5],
    lambda x: frame(x).loc[frame(x).b > 1, ["a", "t"]],
    lambda x: frame(x).loc["c"],
    lambda x: frame(x).sort_values("a").head(8),
    lambda x: column(x).nlargest(3),
    lambda x: column(x).reindex(list("abz"), fill_value=x[0]),
    lambda x: frame(x).dropna().reset_index(drop=True),
    lambda x: frame(x).T,
    lambda x: frame(x).stack().unstack(0),
    lambda x: frame(x).melt("n")["value"],
    lambda x: frame(x).pivot_table("a", "n", KEYS.to_numpy()),
    lambda x: frame(x).merge(pd.DataFrame({"n": [2, 1], "w": x[:2]}), how="left"),
    lambda x: pd.concat([column(x), DATA]),
    lambda x: pd.concat([column(x), DATA.iloc[:4]], axis=1),
    lambda x: frame(x).assign(s="text").select_dtypes(float),
    lambda x: column(x).drop_duplicates().astype(float),
    # Filling
    lambda x: GAPPY.fillna(x[0]) + column(x).fillna(0) + GAPPY.fillna(x * DATA),
    lambda x: frame(x).fillna({"a": 1, "y": x[0]}),
    lambda x: column(x).ffill() + column(x).bfill(),
    lambda x: column(x).interpolate(),
    lambda x: dated(x).interpolate("time"),
    lambda x: column(x).where(column(x) > 1.5, x[0]) + DATA.mask(x > 1, x),
    lambda x: TABLE.where(TABLE > 1, x[0]),
    lambda x: DATA.where(lambda s: s > 1.5, (x * DATA).sort_index()),
    lambda x: column(x).clip(1.2, 2.5) + DATA.clip(upper=x[0]) + np.clip(DATA, x[1], 3),
    lambda x: GAPPY.combine_first(x * DATA),
    lambda x: column(x).replace(np.nan, 2.0).round(1) * x,
    # Statistics
    *[
        lambda x, name=name: getattr(column(x), name)()
        for name in [
            "sum",
            "prod",
            "mean",
            "median",
            "min",
            "max",
            "std",
            "var",
            "sem",
            "skew",
            "kurt",
        ]
    ],
    *methods(column, "cumsum cumprod cummin cummax diff shift"),
    lambda x: (x * DATA).pct_change(),
    lambda x: np.stack([column(x).sum(skipna=False), column(x).sum(min_count=8), x[0]]),
    lambda x: np.std(column(x)) + np.mean(column(x)) + np.max(column(x)),
    lambda x: column(x).quantile([0.1, 0.8]) + column(x).quantile(0.3, "lower"),
    lambda x: column(x)[column(x).idxmax()] * column(x).count() * column(x).rank(),
    lambda x: frame(x).std(),
    lambda x: frame(x).mean(axis=1) + frame(x).max(axis=1) + frame(x).sum(axis=1),
    lambda x: frame(x).agg(["mean", "max"]),
    lambda x: frame(x).cumsum().diff(),
    lambda x: frame(x).quantile(0.4),
    lambda x: column(x).corr(DATA.sort_index()) + column(x).cov(DATA) + column(x).autocorr(),
    lambda x: frame(x).corr() + frame(x).cov(),
    # Groups
    *[
        lambda x, name=name: getattr(groups(x), name)()
        for name in [
            "sum",
            "prod",
            "mean",
            "median",
            "min",
            "max",
            "std",
            "var",
            "sem",
            "skew",
            "first",
            "last",
            "cumsum",
            "cumprod",
            "cummax",
            "diff",
            "shift",
            "ffill",
            "quantile",
        ]
    ],
    lambda x: groups(x).rank() * x + groups(x).count().sum(),
    lambda x: column(x)[groups(x).idxmax()],
    lambda x: frame(x).groupby("n").agg({"a": "mean", "b": ["sum", "std"]}),
    lambda x: frame(x).groupby("n").agg(total=("a", "sum"), spread=("b", np.ptp)),
    lambda x: column(x) - groups(x).transform("mean"),
    lambda x: groups(x).transform(lambda g: g / g.sum()),
    lambda x: DATA.groupby(KEYS).agg(lambda g: x[0] * g.sum()),
    lambda x: frame(x).groupby("n").apply(lambda g: np.average(g.t, weights=g.b)),
    lambda x: TABLE.groupby("n").apply(lambda g: pd.Series({"p": x[0] * g.t.sum(), "q": 1})),
    lambda x: DATA.groupby(x > 1).mean() * x[0],
    lambda x: dated(x).resample("3D").mean(),
    # Windows
    *methods(lambda x: column(x).rolling(4, min_periods=2), "sum mean min max std var median"),
    lambda x: frame(x).rolling(3, center=True).mean(),
    lambda x: dated(x).rolling("4D").sum(),
    lambda x: column(x).expanding().std(ddof=0).iloc[2:],
    lambda x: column(x).rolling(3, 1).quantile(0.3),
    lambda x: column(x).rolling(3, 2).apply(lambda w: w.max() - w.mean()),
    lambda x: DATA.rolling(3).apply(lambda w: w @ x[:3], raw=True),
    lambda x: groups(x).rolling(2, min_periods=1).mean(),
    lambda x: column(x).ewm(span=3).mean(),
    lambda x: column(x).ewm(alpha=0.3, adjust=False, ignore_na=True, min_periods=2).mean(),
    lambda x: GAPPY.ewm(alpha=x[0] / 3).mean() + DATA.ewm(halflife=x[1], adjust=False).mean(),
    lambda x: frame(x).ewm(span=1 + x[0]).mean(),
    # Callbacks
    lambda x: column(x).map(lambda v: v**2) + (x * DATA).apply(math.sqrt),
    lambda x: GAPPY.apply(lambda v: float(x[0]) * v).mean(),
    lambda x: TABLE.n.map({0: x[0], 1: x[1]}),
    lambda x: TABLE.n.map(pd.Series(x[:3])),
    lambda x: TABLE.assign(s="text").apply(lambda row: x[0] * row.y + x[int(row.n)], axis=1),
    lambda x: frame(x).apply(lambda row: row.a * row.b, axis=1),
    lambda x: frame(x).apply(lambda c: c - c.mean()),
    lambda x: column(x).pipe(lambda s, k: s * float(k), x[0]),
    lambda x: sum(row.b * row.t for row in frame(x).itertuples()),
    lambda x: sum(row["b"] for _, row in frame(x).iterrows()),
    # Back to NumPy
    lambda x: column(x).values + np.asarray(column(x)) + column(x).to_numpy(na_value=0),
    lambda x: frame(x).to_numpy() + frame(x).values,
    lambda x: np.array(column(x).tolist()),
    lambda x: np.linalg.norm(x * DATA) + np.nansum(column(x)) + np.trapezoid(x * DATA, TABLE.t),
    lambda x: np.where(column(x) > 2, column(x), 0) + np.interp(TABLE.t, np.arange(N), x),
    lambda x: np.polynomial.polynomial.polyval(GAPPY, x[:3]).mean(),
    lambda x: np.concatenate([column(x), DATA]),
    lambda x: x[0] if column(x).dtype == float and pd.notna(x[0]) else x[1],
]

FIELD = xr.DataArray(
    rng.uniform(1, 2, (3, 3)), {"lat": [10.0, 20, 40], "lon": [0, 1, 2]}, name="field"
)
HOLED = FIELD.where(FIELD < 1.8)


def field(x):
    return x.reshape(3, 3) * HOLED


def set_field(x):
    data = FIELD.copy()
    data[0] = x[:3]
    data.loc[{"lon": 2}] = x[3]
    other = FIELD.copy()
    other *= x[4]
    dataset = xr.Dataset({"a": data})
    dataset["b"] = ("lat", x[:3])
    return dataset.a * dataset.b + other


XARRAY = [
    lambda x: x[0] * FIELD.mean("lon") - FIELD.T,
    lambda x: field(x).isel(lat=[2, 0]) + FIELD * x[1],
    lambda x: np.exp(-field(x)) + np.maximum(x[:3], FIELD),
    lambda x: xr.DataArray(x, dims="t", coords={"t": np.linspace(0, 1, N)}).diff("t"),
    lambda x: xr.DataArray([x[0], x[1]], dims="k") * FIELD,
    *methods(field, "sum mean max median var prod cumsum", "lat"),
    lambda x: np.sum(field(x)) + np.mean(field(x)) + field(x).std(),
    lambda x: field(x).weighted(np.cos(np.deg2rad(FIELD.lat))).mean("lat"),
    lambda x: FIELD.weighted(xr.DataArray(x[:3], dims="lat")).mean(),
    lambda x: field(x).sel(lat=20).fillna(x[0]),
    lambda x: xr.where(field(x) > 1.5, field(x), x[0]) + FIELD.where(FIELD > 1.5, x[1]),
    lambda x: field(x).clip(1, 2) + field(x).shift(lon=1) + field(x).roll(lat=1),
    lambda x: field(x).rolling(lon=2, min_periods=1).mean(),
    lambda x: field(x).coarsen(lon=2, boundary="pad").sum(),
    lambda x: field(x).groupby(FIELD.lon % 2).mean(),
    lambda x: (x[0] * FIELD).integrate("lat") + (x[1] * FIELD).differentiate("lat"),
    lambda x: xr.concat([field(x), FIELD], "lon").stack(z=["lat", "lon"]),
    lambda x: field(x).reindex(lat=[20.0, 30]),
    lambda x: xr.dot(x[0] * FIELD, FIELD, dim="lat"),
    lambda x: xr.apply_ufunc(lambda a: np.asarray(a) ** 2, field(x)),
    lambda x: (x[0] * FIELD.to_dataset()).mean("lon").field,
    lambda x: field(x).values + np.asarray(field(x)) + float(field(x).sum()),
    lambda x: np.linalg.norm(x[0] * FIELD) + field(x).max().item(),
    lambda x: field(x).to_series(),
    set_field,
]

ureg = pint.UnitRegistry()
PIPES = np.arange(1.0, N + 1) * ureg.km


def set_pint(x):
    lengths = np.zeros(3) * ureg.m
    lengths[0] = x[0] * ureg.cm
    lengths += x[:3] * ureg.km
    total = 0 * ureg.m
    total += lengths.sum()
    return total


def stored(x, ratio):
    values = np.zeros(N + 1)
    values[0], values[1:] = x[0] * ratio, x * DATA
    return values + np.array([x[1] * ratio, x[2]]).sum() + np.array([x * DATA, DATA]).sum()


PINT = [
    lambda x: stored(x, 1 * ureg.km / ureg.m),
    lambda x: (0.5 * ureg.Quantity(x[0], "kg") * ureg.Quantity(x, "km/h") ** 2).to("J"),
    lambda x: x * PIPES + ureg.m * x[0] - PIPES * float(x[1]),
    lambda x: (float(x[0]) / ureg.s * x[1] * ureg.m).to_base_units(),
    lambda x: np.sin(x * ureg.degree) + np.exp(-x * PIPES / (5000 * ureg.m)),
    lambda x: ureg.Quantity(x, "degC").to("degF"),
    lambda x: np.sqrt(x * PIPES).mean() + np.std(x * PIPES) ** 0.5,
    lambda x: np.concatenate([x * ureg.m, PIPES]),
    lambda x: np.where(x > 1, x * PIPES, 3 * ureg.m),
    lambda x: np.trapezoid(x * ureg.N, PIPES).to("J"),
    lambda x: (PIPES / (900 * ureg.m)).to("") ** x[0],
    lambda x: float(x[0] * ureg.km / ureg.m) + math.sin(x[1] * ureg.km / ureg.m / 900),
    lambda x: ureg.Quantity([x[0], x[1]], "m").m_as("cm"),
    lambda x: x[0] if x[0] * ureg.km > 300 * ureg.m else x[1],
    set_pint,
]

LENGTHS = np.arange(1.0, N + 1) * u.km


def set_astropy(x):
    lengths = np.zeros(3) * u.m
    lengths[0] = x[0] * u.cm
    lengths += x[:3] * u.km
    total = 0 * u.m
    total += lengths.sum()
    return total


ASTROPY = [
    lambda x: stored(x, 1 * u.km / u.m),
    lambda x: (0.5 * (x[0] * u.kg) * (x * u.km / u.h) ** 2).to(u.J),
    lambda x: x * LENGTHS + u.m * x[0] - LENGTHS * float(x[1]) + 3 * u.m,
    lambda x: (u.Quantity(x, "km") / (x[0] << u.h) + u.m / x[1] / u.s).si,
    lambda x: np.sin(x * u.deg) + np.exp(-x * LENGTHS / (5000 * u.m)),
    lambda x: np.arctan2(x * u.m, LENGTHS).to_value("deg"),
    lambda x: (x * u.deg_C).to(u.K, u.temperature()),
    lambda x: (x * u.nm).to(u.THz, equivalencies=u.spectral()),
    lambda x: np.sqrt(x * LENGTHS).mean() + np.var(x * LENGTHS) ** 0.25,
    lambda x: np.concatenate([LENGTHS, x * u.m]).reshape(2, N).T[1:],
    lambda x: np.where(x > 1, x * LENGTHS, 3 * u.m) + np.clip(x * u.km, 900 * u.m, 1.5 * u.km),
    lambda x: np.trapezoid(x * u.N, LENGTHS).to("J").decompose(),
    lambda x: np.interp(x * 900 * u.m, LENGTHS / 3, x * u.s),
    lambda x: np.linalg.norm(x * LENGTHS) + (x * u.m) @ LENGTHS / u.m,
    lambda x: (LENGTHS / (900 * u.m)).to("") ** x[0],
    lambda x: float(x[0] * u.km / u.m) + u.pc.to(u.lyr, x),
    lambda x: u.Quantity([x[0] * u.m, 2 * u.km]),
    lambda x: x[0] if x[0] * u.km > 300 * u.m and isinstance(x * u.m, u.Quantity) else x[1],
    set_astropy,
]


class Signal(np.ndarray):
    """It has named rows, and a product of its own."""

    def __new__(cls, data, names):
        signal = np.asarray(data).view(cls)
        signal.names = names
        return signal

    def __array_finalize__(self, source):
        self.names = getattr(source, "names", None)

    def __getitem__(self, key):
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)

    def __matmul__(self, other):
        return np.ndarray.__mul__(self, other)

    __rmatmul__ = __matmul__

    @property
    def power(self):
        return float(np.mean(self**2))


STEADY = Signal(np.arange(9.0).reshape(3, 3), "abc")


def signal(x):
    return Signal(x.reshape(3, 3), "abc")


def set_signal(x):
    made = signal(x).copy()
    made[0] = made["c"] * 2
    made += x[0]
    return made


SUBCLASSES = [
    lambda x: np.sin(signal(x) - 1)["b"] + signal(x).T.copy()["a"],
    lambda x: x[0] * STEADY + STEADY * signal(x) - x[:3],
    lambda x: signal(x) @ STEADY + x[:3] @ STEADY + x[:3] @ signal(x),
    lambda x: signal(x).power * isinstance(signal(x), Signal) * (type(signal(x)) is Signal),
    lambda x: np.concatenate([signal(x), STEADY]) * np.linalg.norm(signal(x)),
    lambda x: np.asarray(signal(x)) @ np.asanyarray(signal(x)).sum(0).view(np.ndarray),
    lambda x: np.ndarray.__new__(Signal, (N,), float, x * x).power,
    set_signal,
]


def numbers(result):
    if isinstance(result, pint.Quantity):
        return result.magnitude
    return np.asarray(result.value if isinstance(result, u.Quantity) else result, float)


def labels(result):
    if isinstance(result, pd.Series | pd.DataFrame):
        return result.ndim, [list(axis) for axis in result.axes], getattr(result, "name", None)
    if isinstance(result, xr.DataArray):
        return result.dims, {name: list(index) for name, index in result.indexes.items()}
    return str(getattr(result, "units", getattr(result, "unit", None)))


def check(f):
    """Compare labels, values and a directional derivative with a plain call's, in both modes."""
    direction = np.random.default_rng(2).normal(size=N)

    def loss(x):
        result = f(x)
        values = np.ravel(numbers(result))
        return np.nansum(np.cos(np.arange(len(values))) * values), result

    step = la.value_and_grad(loss, has_aux=True)
    for run in step, la.jit(step):
        for x in POINTS:
            (_, found), gradient = run(x)
            expected = f(x.copy())
            assert labels(found) == labels(expected)
            assert type(found) is type(expected) or np.isscalar(expected)
            assert_allclose(numbers(found), numbers(expected), 1e-10, 1e-12)
            ends = [loss(x + h * direction)[0] for h in (1e-6, -1e-6)]
            assert_allclose(gradient @ direction, (ends[0] - ends[1]) / 2e-6, 1e-5, 1e-7)


def table(cases):
    ids = [f"line{f.__code__.co_firstlineno}{''.join(f.__defaults__ or ())}" for f in cases]
    return pytest.mark.parametrize("f", cases, ids=ids)


@table(PANDAS + XARRAY + PINT + ASTROPY + SUBCLASSES)
def test_as_in_a_plain_call(f):
    check(f)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: column(x).describe()["mean"], "Series.describe"),
        (lambda x: column(x).rolling(3).corr(DATA).sum(), "Rolling.corr"),
        (lambda x: dated(x).interpolate("pchip").sum(), "interpolate"),
        (lambda x: (x * GAPPY.astype("Float64")).sum(), "astype"),
        (lambda x: field(x).interp(lat=15.0).sum(), "xarray's interp"),
        (lambda x: (PIPES ** x[0]).magnitude[0], "exponent"),
        (lambda x: (LENGTHS ** x[0]).value[0], "exponent"),
        (lambda x: (x[0] * u.mag(u.m)).value, "logarithmic"),
        (lambda x: (x[0] * u.m).insert(0, 1 * u.m), "no .insert"),
    ],
)
def test_what_cannot_keep_its_meaning_is_refused(f, message):
    with pytest.raises(la.LazyadError, match=message):
        la.grad(f)(POINTS[0])


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x: column(x)["absent"], KeyError),
        (lambda x: x[:2] * DATA, ValueError),
        (lambda x: column(x) > DATA.sort_index(), ValueError),
        (lambda x: x[0] * ureg.m + ureg.s * 1, pint.DimensionalityError),
        (lambda x: x[0] * u.m + 1 * u.s, u.UnitConversionError),
        (lambda x: float(x[0] * u.m), TypeError),
    ],
)
def test_a_librarys_own_errors_stay(f, error):
    for run in f, la.grad(f):
        with pytest.raises(error) as caught:
            run(POINTS[0])
        assert not isinstance(caught.value, la.LazyadError)


def test_an_attribute_computed_from_the_data_is_refused():
    class Measured(np.ndarray):
        def __array_finalize__(self, source):
            self.length = np.linalg.norm(np.asarray(self))

    with pytest.raises(la.LazyadError, match="Measured"):
        la.grad(lambda x: x.view(Measured).length)(POINTS[0])


def test_a_method_without_a_rule_runs_where_no_gradient_flows():
    step = la.jit(lambda x: column(x).describe()["std"])
    for x in POINTS:
        assert step(x) == pytest.approx(column(x).std())


def test_one_plan_serves_any_values_and_gaps():
    def loss(x):
        clipped = (x * DATA).clip(upper=2).where(x * DATA > 1)
        return clipped.groupby(KEYS).std().sum() + clipped.rolling(3, 1).mean().median()

    step = la.jit(la.value_and_grad(loss))
    for x in *POINTS, np.where(np.arange(N) == 2, np.nan, POINTS[0]):
        assert step(x)[0] == pytest.approx(loss(x))
    assert len(versions(step)) == 1 and is_compiled(step)


def test_a_labelled_argument_keeps_its_labels():
    gradient = la.grad(lambda s: s["a"] * s.mean())(GAPPY)
    assert_allclose(gradient[-1], GAPPY.mean() + GAPPY["a"] / GAPPY.count())
    assert_allclose(la.grad(lambda a: a.sel(lat=20).sum())(FIELD).sum(1), [0, 3, 0])


def test_other_transforms_give_plain_derivatives():
    assert_allclose(la.jacobian(lambda k: (k * DATA).cumsum())(2.0), DATA.cumsum())
    assert_allclose(la.hessian(lambda k: (k * GAPPY).var())(2.0), 2 * GAPPY.var())
    assert_allclose(la.vmap(lambda x: column(x).mean())(POINTS), [column(x).mean() for x in POINTS])
    assert la.vmap(lambda k: k * LENGTHS)(np.ones(2)).unit == u.km


def test_outside_a_scope():
    k = la.Variable(2.0)
    total = (k * GAPPY).std() + np.sin(np.ones(1) * u.deg * k).value[0] + (k * HOLED).mean().data
    total.backward()
    assert_allclose(k.grad, GAPPY.std() + np.cos(np.radians(2)) * np.pi / 180 + HOLED.mean())


def test_a_node_stored_in_shared_memory_is_seen():
    def f(x):
        data = FIELD.copy()
        data.values[0] = x[:3]
        return data.mean()

    check(f)


def test_a_query_sees_the_callers_variables():
    def f(x):
        least = 1  # noqa: F841
        return frame(x).query("n >= @least").b.sum()

    assert_allclose(la.grad(f)(POINTS[0]), 2 * POINTS[0] * (TABLE.n >= 1))


def test_jit_follows_a_registrys_settings():
    registry = pint.UnitRegistry()
    step = la.jit(lambda k: (k * registry.m).to_base_units().magnitude)
    assert step(1.0) == step(1.0) == step(1.0) == 1
    registry.default_system = "cgs"
    assert step(1.0) == 100


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: np.ones(2) * u.m, lambda q: q.si.value, lambda q: q.__imul__(u.km)),
        (lambda: np.ones(2) * u.m, lambda q: q.value, lambda q: q.fill(2 * u.m)),
        (lambda: np.ones(2) * ureg.m, lambda q: q.m_as("m"), lambda q: q.__imul__(2)),
        (lambda: 2.0 * ureg.m, lambda q: q.magnitude, lambda q: q.ito("cm")),
        (FIELD.copy, lambda a: a.mean().data, lambda a: a.values.fill(0)),
        (
            FIELD.copy,
            lambda a: a.integrate("lat").data,
            lambda a: a.coords.update({"lat": [1, 2, 3]}),
        ),
        (FIELD.copy().to_dataset, lambda d: d.sum().field.data, lambda d: d.field.values.fill(0)),
    ],
)
def test_jit_follows_a_change_of_labelled_data(make, read, change):
    data = make()
    step = la.jit(lambda k: read(k * data))
    before = [step(1.0) for _ in range(3)][-1]
    change(data)
    assert not np.allclose(read(data), before)
    assert_allclose(step(1.0), read(data))


@pytest.mark.parametrize(
    "arguments",
    [
        (LENGTHS, LENGTHS.value * u.m),
        (PIPES, PIPES.magnitude * ureg.m),
        (DATA, DATA.set_axis(LABELS[::-1]), DATA.rename("other")),
        (FIELD, FIELD.assign_coords(lat=[1, 2, 3]), FIELD.rename(lat="y")),
    ],
)
def test_jit_tells_arguments_apart_by_their_labels(arguments):
    step = la.jit(lambda k, data: k * data)
    for data in arguments * 2:
        assert labels(step(2.0, data)) == labels(data)
