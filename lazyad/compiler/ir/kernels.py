"""What a kernel computes, said in no device's terms. A backend prints this.

A kernel runs its instructions, in order, at every point of a box of loops. The points may be
visited in any order unless it says otherwise. Where its arrays lie, and the values of its
constants, belong to each call, so that one kernel serves every step of a loop.
"""

from typing import Any, NamedTuple

from lazyad.graph.arrays import Shape

#: The dtypes that kernels compute in, by NumPy's letters.
DTYPES = "?bBhHiIlLqQfd"

#: A float32 sum with more terms per total than this runs in double, to match NumPy's pairwise sums.
LONGEST_SINGLE_SUM = 128

MEMORY_OPS = frozenset({"load", "store", "reduce", "scan"})
TRANSCENDENTAL = frozenset(
    {
        *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "power", "hypot"),
        *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2"),
        *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh", "erf", "erfc"),
    }
)
#: These call scipy.special's C functions. One that can hang on inf, as hyp1f1 does, must not be
#: among them, since a plan may compute values that it then discards.
SPECIAL = frozenset(
    {
        *("logit", "exp10", "exprel", "boxcox", "entr", "rel_entr", "kl_div", "huber"),
        *("erfcx", "erfinv", "erfcinv", "ndtr", "log_ndtr", "ndtri", "exp1", "expi"),
        *("gamma", "gammaln", "loggamma", "rgamma", "psi", "beta", "betaln"),
        *("gammainc", "gammaincc", "betainc", "stdtr", "chdtr", "chdtrc"),
        *("i0", "i1", "i0e", "i1e", "j0", "j1", "y0", "y1", "k0", "k1"),
        *("jv", "yv", "iv", "kv", "ive", "kve", "k0e", "k1e", "poch", "binom", "gammasgn"),
        *("gammaincinv", "gammainccinv", "betaincc", "betaincinv", "betainccinv", "stdtrit"),
        *("chdtri", "pdtr", "pdtrc", "fdtr", "fdtrc", "fdtri", "gdtr", "gdtrc", "chndtr"),
        *("owens_t", "ndtri_exp", "erfi", "dawsn", "voigt_profile", "wrightomega", "powm1"),
        *("boxcox1p", "inv_boxcox", "inv_boxcox1p", "pseudo_huber"),
        *("ellipk", "ellipkm1", "ellipe", "ellipkinc", "ellipeinc"),
        *("elliprc", "elliprd", "elliprf", "elliprg", "elliprj"),
        *("hyp0f1", "hyp2f1"),
    }
)
#: The elementwise instructions, named as NumPy's ufuncs, with the kinds of dtype that they take.
#: `times`, `over` and `times_gradient` are the chain rule's. There are also `where` and `cast`.
ELEMENTWISE = {
    **dict.fromkeys(TRANSCENDENTAL, "f"),
    **dict.fromkeys(["divide", "sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fmod"], "f"),
    **dict.fromkeys(["times", "over", "times_gradient"], "f"),
    **dict.fromkeys(["add", "subtract", "multiply", "negative", "remainder"], "fiu"),
    **dict.fromkeys(["absolute", "sign"], "fi"),
    **dict.fromkeys(["maximum", "minimum", "equal", "not_equal"], "fiub"),
    **dict.fromkeys(["less", "less_equal", "greater", "greater_equal"], "fiub"),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor", "invert"], "iub"),
    "floor_divide": "iu",
}
#: Rough costs in additions; every other instruction costs 1.
COSTS = {
    **dict.fromkeys(TRANSCENDENTAL, 30),
    **dict.fromkeys(SPECIAL, 200),
    **dict.fromkeys(("fmod", "remainder", "floor_divide"), 20),
    **dict.fromkeys(("divide", "over", "sqrt"), 9),
    "constant": 0,
    "copy": 0,
}


class Instruction(NamedTuple):
    """One step. `args` are the positions of earlier instructions.

    op        args                  detail
    constant                        its position among the call's constants
    inside    offset, size          a Test: whether 0 <= offset + steps . point < size
    load      mask?, *positions     a Place; a masked-out element reads as 0
    store     value, *positions     a Place; with `fold`, it is folded into what is there
    reduce    value                 a Place; folds over the loops that do not move it
    scan      value                 a Place; stores the running fold along the loop `along`
    check     value                 the replay fails if it is true anywhere
    """

    op: str
    dtype: str
    args: tuple[int, ...]
    detail: Any

    @property
    def positions(self) -> tuple[int, ...]:
        return self.args[len(self.args) - len(self.detail.position_strides) :]


class Place(NamedTuple):
    """An element in memory: a pointer's at this point, moved by a distance and by `positions`."""

    pointer: int
    displacement: int
    #: The stride, in elements, of each computed position.
    position_strides: tuple[int, ...]
    fold: str | None = None
    along: int | None = None


class Test(NamedTuple):
    steps: tuple[int, ...]
    #: Its result at most points, which a backend may give a path of its own.
    usually: bool


class Kernel(NamedTuple):
    extents: Shape
    #: For each pointer, its stride along each loop, in elements.
    strides: tuple[tuple[int, ...], ...]
    instructions: tuple[Instruction, ...]
    #: The points must be visited in C order, because several may store to one element.
    ordered: bool = False
    #: The loop whose extent each call gives; `extents` then holds a typical one.
    open_loop: int | None = None
    #: The value of each constant, as an integer's bits, or None where the calls differ.
    constants: tuple[int | None, ...] = ()
