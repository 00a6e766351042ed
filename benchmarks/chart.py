"""Draw the ratios that race.py prints.

python benchmarks/race.py | python benchmarks/chart.py docs/images/speed.svg
"""

import re
import sys

import matplotlib.pyplot as plt

rows = re.findall(r"^(\w+)/(small|large) .* ([\d.]+)$", sys.stdin.read(), re.MULTILINE)
ratios = {(name, size): float(ratio) for name, size, ratio in rows}
names = sorted({name for name, _ in ratios}, key=lambda name: ratios[name, "large"])

figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
for size, marker in ("small", "o"), ("large", "s"):
    axes.plot([ratios[name, size] for name in names], names, marker, label=f"{size} inputs")
axes.axvline(1, color="black", linewidth=1)
axes.set(xscale="log", xlim=(0.5, None), xlabel="The fastest peer's time over lazyad's")
axes.xaxis.set_major_formatter("{x:g}")
axes.grid(alpha=0.3)
axes.legend(loc="lower right")
figure.savefig(sys.argv[1], metadata={"Date": None})
