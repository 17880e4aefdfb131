"""The installed Jupyter kernels, as clients see them."""

from __future__ import annotations

from strata.kernels.choices import kind_of
from strata.kernels.specs import kernelspecs
from strata.notebook.protocol.replies import InstalledKernel


def installed_kernels() -> list[InstalledKernel]:
    """Blocks, since each Python is asked about itself the first time."""
    return [
        InstalledKernel(
            name=spec.name,
            display_name=spec.display_name,
            language=spec.language,
            support=kind_of(spec),
            path=str(spec.folder),
            problem=spec.problem,
        )
        for spec in kernelspecs()
    ]
