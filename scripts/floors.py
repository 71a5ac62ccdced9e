"""Prints pip constraints that hold each dependency at the floor that pyproject.toml gives it."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = (each for extra in project["optional-dependencies"].values() for each in extra)
floors = (
    re.match(r"([\w-]+)[^>]*>=([\d.]+)", each) for each in (*project["dependencies"], *extras)
)
print(*sorted({f"{floor[1]}=={floor[2]}" for floor in floors if floor}), sep="\n")
