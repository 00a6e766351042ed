"""The examples in the docs run, and the fits to real data are good."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    assert "la" in runpy.run_path(str(tmp_path / "example.py"))


def test_fits_to_real_data(capsys):
    runpy.run_path(str(ROOT / "docs" / "examples" / "fit_real_data.py"), run_name="__main__")
    printed = capsys.readouterr().out
    errors = [float(error) for error in re.findall(r"relative error (\S+)", printed)]
    assert len(errors) == 4 and max(errors) < 1e-7
    assert float(re.search(r"tumours: (\S+)%", printed)[1]) > 95
    assert float(re.search(r"species: (\S+)", printed)[1]) > 0.9
