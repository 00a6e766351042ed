"""explain, draw and debug_nans."""

import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import lazyad as la
from lazyad.replay.hot import HOT

SETTINGS = {"gain": 2.0}


def model(x):
    if np.sum(x) > 0:
        x = np.sort(x)[1:]  # another shape, so that one plan cannot hold both sides
    return np.sum(np.exp(x)) * SETTINGS["gain"]


def test_explain_a_jitted_function(capsys, monkeypatch):
    step = la.jit(la.grad(model))
    for x in np.ones(5), np.ones(7), -np.ones(7):
        step(x)
    monkeypatch.setitem(SETTINGS, "gain", 3.0)
    step(np.ones(5))
    la.explain(step)
    printed = capsys.readouterr().out
    for expected in [
        "has 4 plans",
        "over 7: multiply, exp, add.reduce",
        "fall back to NumPy: 1\n    argsort",
        "if np.sum(x) > 0:",
        "bytes of workspace",
        "1. first call",
        "2. argument 0 is float64[7], and was float64[5]",
        "3. Python read False where it had read True",
        "4. SETTINGS changed",
    ]:
        assert expected in printed


def test_explain_says_why_a_function_is_not_compiled(capsys):
    rng = np.random.default_rng(0)
    step = la.jit(lambda x: x * rng.random())
    with pytest.warns(la.UncompiledWarning):
        step(1.0)
    la.explain(step)
    assert "uncompiled, because it draws random numbers from rng" in capsys.readouterr().out
    with pytest.raises(TypeError, match="jitted function"):
        la.explain(la.grad(step))


def test_explain_a_node_before_and_after_it_is_hot(capsys):
    x = la.Variable(np.ones(20))
    y = np.sum(np.sin(x))
    la.explain(y)
    for _ in range(HOT + 3):
        x.value += 1
        y.backward()
    la.explain(y)
    la.explain(np.sin(la.placeholder((None,))))
    cold, hot = capsys.readouterr().out.split("replayed by this plan")
    assert "runs eagerly" in cold and "sin" in cold and "cos" in hot and "no value" in hot


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot")
@pytest.mark.parametrize("name", ["<b>w</b>", 'a"];x[label="', "\\N \\", "&amp; {|}", "größe"])
def test_a_name_stays_text_in_a_picture(name):
    picture = la.draw(np.sin(la.Variable(1.0, name)))
    svg = ElementTree.fromstring(picture._repr_mimebundle_()["image/svg+xml"])
    assert name in [element.text for element in svg.iter()]


def test_draw_marks_stale_nodes_and_folds_a_long_graph():
    x, other = la.Variable(1.0), la.Variable(2.0)
    y = np.cos(other) + np.sin(x)
    x.value = 3.0
    stale = [line for line in la.draw(y).body if "stale" in line]
    assert len(stale) == 2 and not any("cos" in line for line in stale)
    for _ in range(5000):
        y = y * 0.5 + x
    picture = la.draw(y)
    assert len(picture.body) < 200 and "9,965 more nodes" in picture.source


def test_draw_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(ImportError, match=r"\[draw\]"):
        la.draw(la.Variable(1.0))


def distance(x):
    shifted = np.log(x + 1)
    return np.sum(np.sqrt(shifted))


@pytest.mark.parametrize("mode", [lambda f: f, la.jit], ids=["eager", "jit"])
def test_debug_nans_names_the_line_forward_and_backward(mode):
    step = mode(la.grad(distance))
    step(np.ones(2))
    with la.debug_nans():
        step(np.ones(2))
        for x, message in [
            (-2.0, r"log gave NaN\n.*np.log\(x \+ 1\)"),
            (-1.0, "log gave inf"),
            (0.0, r"gradient of sqrt in argument 0 has inf\n.*np.sqrt\(shifted\)"),
            (np.nan, "add was given, in argument 0, NaN"),
        ]:
            with pytest.raises(la.NonFiniteError, match=message):
                step(np.array([1.0, x]))
        with pytest.raises(la.NonFiniteError, match=r"np.log\(x \+ 1\)"):
            mode(distance)(np.array([1.0, -2.0]))
    assert np.isinf(step(np.zeros(2))).all()


def test_debug_nans_on_a_replay_leaves_gradients_alone_and_lets_masks_pass():
    x = la.Variable([1.0, 2.0])
    with la.debug_nans():
        y = distance(x)
        np.sum(la.nn.softmax(np.where([True, False], x, -np.inf))).backward()
    for _ in range(HOT + 3):
        x.value, x.grad = x.value + 1, None
        y.backward()
    before, x.value = x.grad.copy(), [1.0, 0.0]
    with la.debug_nans(), pytest.raises(la.NonFiniteError, match=r"np.sqrt\(shifted\)"):
        y.backward()
    assert (x.grad == before).all()


def test_explain_names_a_loop_that_was_written_out(capsys):
    def chatty(x):
        for _ in range(500):
            x = np.sin(x)
            print(end="")
        return x

    step = la.jit(chatty)
    step(np.ones(3))
    la.explain(step)
    written_out = capsys.readouterr().out.partition("written out")[2]
    assert "for _ in range(500)" in written_out and "print" in written_out
