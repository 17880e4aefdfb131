"""How to get an optional package."""

from __future__ import annotations


def install_advice(package: str, extra: str | None, also_in_notebook: bool = False) -> str:
    """A sentence on how to install it. `also_in_notebook` offers the notebook's environment too."""
    ways = [f"add {package} to the notebook's dependencies"] if also_in_notebook else []
    if extra:
        ways.append(
            f"run `pip install '.[{extra}]'` in Strata's checkout, with the server's Python"
        )
    return f"To get it, {', or '.join(ways)}."
