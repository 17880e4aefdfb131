"""What a connection holds."""

from __future__ import annotations

from strata_kernel.sql.run import tables

__all__ = ["tables"]
