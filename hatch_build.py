"""Compile the web UI into the wheel, so that installed users need neither Node nor a network."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class WebUIHook(BuildHookInterface):
    """The server and the CLI work without the UI, so failing to build it only warns."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable" or os.environ.get("STRATA_SKIP_UI_BUILD"):
            return
        if subprocess.call([sys.executable, Path(self.root, "scripts", "build-ui")]) == 0:
            build_data["artifacts"].append("/strata/static")
        else:
            self.app.display_warning("The web UI was not built, and this wheel does not hold it.")
