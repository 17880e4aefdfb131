"""Compile the web UI into the wheel, so that an installed Strata needs no network to serve it."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class WebUIHook(BuildHookInterface):
    """A build step that runs scripts/build-ui, and fails if that does."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable" or os.environ.get("STRATA_SKIP_UI_BUILD"):
            return
        if subprocess.call([sys.executable, Path(self.root, "scripts", "build-ui")]):
            self.app.abort("To install Strata without its web UI, set STRATA_SKIP_UI_BUILD=1.")
        build_data["artifacts"].append("/strata/static")
