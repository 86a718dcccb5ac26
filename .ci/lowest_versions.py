"""Prints a pin for each dependency in pyproject.toml, and for each package of the named extras.

The pin is the lowest version that we allow and that has a wheel for this Python and machine. On the
oldest Python that we support, that is the lower bound itself.
"""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [line for extra in sys.argv[1:] for line in project["optional-dependencies"][extra]]
for requirement in map(Requirement, dict.fromkeys(project["dependencies"] + extras)):
    listing = subprocess.check_output(
        [
            sys.executable,
            "-m",
            "pip",
            "index",
            "versions",
            "--json",
            "--only-binary=:all:",
            requirement.name,
        ]
    )
    allowed = requirement.specifier.filter(json.loads(listing)["versions"])
    print(f"{requirement.name}=={min(allowed, key=Version)}")
