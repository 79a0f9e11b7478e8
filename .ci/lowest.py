"""Print each requirement in pyproject.toml, with those of the named extras, at its lower bound.

python .ci/lowest.py hpc s3 test
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [each for name in sys.argv[1:] for each in project["optional-dependencies"][name]]
for requirement in project["dependencies"] + extras:
    if ">=" not in requirement:
        sys.exit(f"{requirement!r} has no lower bound. Give it the oldest release that works.")
    print(requirement.replace(">=", "=="))
