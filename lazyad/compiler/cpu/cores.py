"""How many threads this process should keep busy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path


def _quotas(root: Path) -> Iterator[float]:
    """Yield the limits, in cores, of this process's control groups and of those above them."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            # A container may see its own group mounted as the topmost one.
            own = Path(group.lstrip("/"))
            for path in own, *own.parents:
                folder = root / "sys/fs/cgroup" / controllers / path
                with suppress(OSError, ValueError):  # no limit is written "max", or -1
                    quota, period = " ".join((folder / f).read_text() for f in files).split()
                    if int(quota) > 0:
                        yield int(quota) / int(period)


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores that this process may run on, and that its container's quota pays for."""
    cores = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)
    return min([len(cores), *map(ceil, _quotas(root))])


def thread_count() -> int:
    """Return LAZYAD_NUM_THREADS, or else the usable cores, but no more than OMP_NUM_THREADS."""
    setting = os.environ.get("LAZYAD_NUM_THREADS")
    if setting is not None:
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"LAZYAD_NUM_THREADS must be a positive integer, not {setting!r}")
        return int(setting)
    # OpenMP's is a list, outermost level first. It is not lazyad's to refuse a bad one.
    shared = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    cores = usable_cores()
    return min(cores, int(shared) or cores) if shared.isdecimal() else cores
