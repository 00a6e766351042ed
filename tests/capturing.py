"""Choosing which loops are captured, and seeing which were."""

from contextlib import contextmanager
from unittest.mock import patch

from lazyad.frontend.capture import entries


@contextmanager
def written_out():
    """Capture no loop and no branch."""
    with patch.object(entries, "_may_capture", lambda: False):
        yield


@contextmanager
def captured():
    """Capture every loop that can be, however short. Give the regions and the obstacles."""
    regions, obstacles = [], []
    record, report = entries._region, entries._report

    def noted(site, *args):
        record(site, *args)
        regions.append(site.node.lineno)

    def reported(site, frame):
        if site.obstacle:
            obstacles.append(f"line {site.node.lineno}: {site.obstacle}")
        report(site, frame)

    settings = {"WORTH_COMPILING": 0, "LEAST_CALLS": 0, "_region": noted, "_report": reported}
    with patch.multiple(entries, **settings):
        yield regions, obstacles
