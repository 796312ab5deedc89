"""Prints a pip pin for the oldest allowed release of each dependency that users install."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in (*project["dependencies"], *extras["plot"], *extras["tensorboard"]):
    print("==".join(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()), end=" ")
