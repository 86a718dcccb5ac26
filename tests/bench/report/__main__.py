import datetime
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import click

from bench import data, machine
from bench.gaps import Gaps
from bench.report import kernels
from bench.report.sections import ROOT, all_sections
from bench.tables import markdown


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--into", type=Path, default=ROOT / "build/report", help="The folder to write to.")
@click.option("--quick", is_flag=True, help="One short turn each: it checks the set-up only.")
def main(patterns, into, quick):
    """Writes report.md, report.json and report.svg, with the sections whose titles match.

    The files hold no host name, user name or path. Run it on an otherwise idle machine.
    """
    started, gaps, texts = time.monotonic(), Gaps(), {}
    facts = {"date": str(datetime.date.today()), **machine.describe(), "before": machine.strain()}
    if quick:
        facts["warning"] = "This is a quick run, whose figures mean nothing."
    report = {"machine": facts, "sections": {}} | vars(gaps)
    sections = all_sections(facts["kernels"], quick)
    if not (sections := [s for s in sections if re.search("|".join(patterns), s.title, re.I)]):
        raise click.UsageError("no section matches")
    into.mkdir(parents=True, exist_ok=True)
    (into / "report.svg").unlink(missing_ok=True)

    def save():
        facts["after"] = f"{(time.monotonic() - started) / 60:.1f} minutes, {machine.strain()}"
        (into / "report.json").write_text(json.dumps(report, indent=2), "utf-8")
        (into / "report.md").write_text(page(report, texts, into / "report.svg"), "utf-8")

    for number, section in enumerate(sections, 1):
        minutes = (time.monotonic() - started) / 60
        print(f"{minutes:4.1f} min: {section.title} ({number} of {len(sections)})", flush=True)
        with gaps.measuring(section.title):
            texts[section.title], report["sections"][section.title] = section.run()
        save()
    with gaps.measuring("the chart"):
        data.need("matplotlib")
        files = [into / "report.json", into / "report.svg"]
        subprocess.run([sys.executable, "-m", "bench.chart", *files], check=True)
    save()
    print(*missing(report), f"Please send us the files in {into}", sep="\n")
    sys.exit(any(each["failed"] for each in (report, *report["sections"].values())))


def page(report, texts, chart):
    parts = ["# lodserve's speed on one machine"]
    parts.append(markdown(["machine", ""], report["machine"].items()))
    if chart.exists():
        parts.append(f"![Speed-ups over each peer]({chart.name})")
    if lines := missing(report):
        parts += ["## Not measured", "\n".join(lines)]
    sections = report["sections"]
    for title, text in texts.items():
        if title == "Kernels" and "kernels" in sections[title]:
            text = kernels.tables(sections[title], sections.get("AVX2", {}).get("kernels", ()))
        if title != "AVX2":
            parts += [f"## {title}", text]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def missing(report):
    lines = [
        f"- {word} {name}: {reason}."
        for results in (report, *report["sections"].values())
        for word, key in [("**Failed**", "failed"), ("Skipped", "skipped")]
        for name, reason in results[key].items()
    ]
    return list(dict.fromkeys(lines))


main(prog_name="make report ARGS=")
