"""On PYTHONPATH, this empties every table in `strata_kernel.rules` as its module is imported."""

import re
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class EmptyingLoader(SourceFileLoader):
    """Runs a module of rules, and then empties its tables, before anything can have read them."""

    def exec_module(self, module):
        super().exec_module(module)
        for name, table in list(vars(module).items()):
            if name.isupper():
                setattr(module, name, emptied(table))


class RulesFinder:
    """Gives the modules of rules that loader."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if not name.startswith("strata_kernel.rules."):
            return None
        if spec := PathFinder.find_spec(name, path):
            spec.loader = EmptyingLoader(name, spec.origin)
        return spec


def emptied(table):
    if isinstance(table, re.Pattern):
        return re.compile("(?!)" + "()" * table.groups)
    if isinstance(table, (set, frozenset, dict, tuple, list)):
        return type(table)()
    raise TypeError(f"cannot empty {table!r}")


sys.meta_path.insert(0, RulesFinder)
