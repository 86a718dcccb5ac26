"""Each metric's type and labels, as the manual lists them and as a server exports them."""

import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families


def documented_metrics():
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    return {
        name: (kind, set(re.findall(r"\w+", labels)))
        for name, kind, labels in re.findall(r"^\| `([a-z_]+)` \| (\w+) \|(.*?)\|", page, re.M)
    }


def exported_metrics(server):
    return {
        family.name + "_total" * (family.type == "counter"): (
            family.type,
            set(family.samples[0].labels) - {"le"},
        )
        for family in text_string_to_metric_families(server.scrape())
        if not family.name.startswith("process_")
    }
