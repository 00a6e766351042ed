"""The examples in the docs run, and the fits to real data are good."""

import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param("\n".join(blocks), id=page.name)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    assert "la" in runpy.run_path(str(tmp_path / "example.py"))


def test_the_manual_builds_with_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "sphinx", "--fail-on-warning", "--quiet", ROOT / "docs"]
    subprocess.run([*command, tmp_path], check=True)
    reference = (tmp_path / "reference.html").read_text()
    for name in "grad", "Variable", "optimize.Adam.step", "nn.conv2d", "dask.value_and_grad":
        assert f'id="lazyad.{name}"' in reference


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("fit_ode", 2),
        ("stiff_kinetics", 3),
        ("topology_optimisation", 0.16),
        ("inverse_heat", 0.12),
        ("gaussian_process", 0.1),
        ("hamiltonian_monte_carlo", 0.06),
    ],
)
def test_recipe_finds_the_truth(name, bound):
    assert 0 < runpy.run_path(str(ROOT / "docs" / "examples" / f"{name}.py"))["main"]() < bound


def test_wave_tomography_finds_the_map():
    main = runpy.run_path(str(ROOT / "docs" / "examples" / "wave_tomography.py"))["main"]
    assert 0 < main(size=64, shots=6, iterations=20) < 0.35


def test_fits_to_real_data(capsys):
    runpy.run_path(str(ROOT / "docs" / "examples" / "fit_real_data.py"), run_name="__main__")
    printed = capsys.readouterr().out
    errors = [float(error) for error in re.findall(r"relative error (\S+)", printed)]
    assert len(errors) == 4 and max(errors) < 1e-7
    assert float(re.search(r"tumours: (\S+)%", printed)[1]) > 95
    assert float(re.search(r"species: (\S+)", printed)[1]) > 0.9


#: By recipe: a smaller problem, and how far from the truth its fit may be.
RECIPES = {
    "kalman_filters": ({"tracks": 20, "times": 100, "steps": 60}, 0.2),
    "matrix_product_state": ({"length": 6, "chains": 2, "steps": 400}, 2e-3),
    "small_gaussian_processes": ({"count": 40, "steps": 50}, 0.15),
}


def fitted(name, device, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")
    return importlib.import_module(name).main(device, **RECIPES[name][0])


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_on_both_devices(name, monkeypatch, cupy):
    errors = [fitted(name, device, monkeypatch) for device in ("cpu", "cuda")]
    assert 0 < errors[0] < RECIPES[name][1] and errors[1] == pytest.approx(errors[0], rel=0.05)


def test_the_networks_learn_the_digits(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")
    accuracy, bound, baseline = importlib.import_module("digits").main()
    assert accuracy >= 0.97 and bound < baseline - 0.5
