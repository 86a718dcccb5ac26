"""What `tune` prints."""

from typing import Any

from lodserve_proto.wording import byte_size
from lodserve_server.cli.terminal import duration, print_lines, print_table
from lodserve_server.cli.tuning.candidates import Candidate
from lodserve_server.cli.tuning.search import Search, StepSearch


def as_report(name: str, search: Search, *, written: bool) -> dict[str, Any]:
    return {
        "name": name,
        "samples": {"judging": len(search.reference), "calibration": len(search.calibration)},
        "steps": [
            {
                "name": step.name,
                "default": step.candidates[0].title,
                "current": step.current.title,
                "winner": step.winner.title,
                "candidates": [_candidate(each, step) for each in step.candidates],
            }
            for step in search.steps
        ],
        "written": written,
        "notes": search.notes,
        "warnings": list(dict.fromkeys(search.warnings)),
    }


def _candidate(candidate: Candidate, step: StepSearch) -> dict[str, Any]:
    measured = {
        "seconds": candidate.seconds,
        "ratio": candidate.seconds / step.candidates[0].seconds,
        "resident_bytes": candidate.resident_bytes,
    }
    return {
        "name": candidate.title,
        "passes": candidate.passes,
        "error": candidate.error,
        **(dict.fromkeys(measured) if candidate.error else measured),
        "finalist": bool(candidate.rounds),
        "agreement": [each._asdict() for each in candidate.agreements],
    }


def print_report(report: dict[str, Any]) -> None:
    for step in report["steps"]:
        judging = report["samples"]["judging"]
        print_lines([f"{report['name']}, step {step['name']}: judged on {judging} of the samples"])
        rows = [_row(each, step) for each in step["candidates"]]
        print_table(["Candidate", "Time", "Ratio", "Memory", "Agreement", "Verdict"], rows)
        print_lines([""])
    print_lines(f"Note: {note}" for note in report["notes"])
    print_lines(f"Warning: {warning}" for warning in report["warnings"])
    changes = [step for step in report["steps"] if step["winner"] != step["current"]]
    for step in changes:
        ratio = next(each["ratio"] for each in step["candidates"] if each["name"] == step["winner"])
        print_lines(
            [f"Step {step['name']}: {step['winner']}, in {ratio:.2f} of the default's time."]
        )
    if report["written"]:
        print_lines(["Wrote pipeline.toml. To go back, run `lodserve tune DIR --undo`."])
    elif changes:
        print_lines(["Nothing was changed. To apply this, add --write."])
    else:
        print_lines(
            ["Nothing that passes is clearly faster than the current setting, which stays."]
        )


def _row(candidate: dict[str, Any], step: dict[str, Any]) -> list[str]:
    name = candidate["name"]
    if candidate["error"]:
        return [name, "-", "-", "-", "-", f"failed: {' '.join(candidate['error'].split())[:200]}"]
    roles = [role for role in ("default", "current", "winner") if step[role] == name]
    agreement = "-"
    for worst in candidate["agreement"][:1]:
        agreement = f"{worst['value']:.1%} {worst['measure']}"
        if not candidate["passes"]:
            roles.append(f"rejected: {worst['output']} is below {100 * worst['least']:g}%")
    time, memory = duration(candidate["seconds"]), byte_size(candidate["resident_bytes"])
    return [name, time, f"{candidate['ratio']:.2f}", memory, agreement, ", ".join(roles)]
