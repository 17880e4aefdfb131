"""The script that the server runs in a notebook's interpreter to get kernels.

It becomes one kernel or, given a socket to take requests from, the parent that kernels fork from.
"""

import os
import sys


def _make_importable(package_dir: str, overlay: str | None) -> None:
    """Load this package by its location, as the folder around it may hold all of the server's."""
    if sys.path[0] == os.path.realpath(package_dir):
        del sys.path[0]
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location("strata_kernel", os.path.join(package_dir, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = package = module_from_spec(spec)
    spec.loader.exec_module(package)
    if overlay:
        sys.path.append(overlay)  # Last, so that the notebook's own versions win.


def main() -> None:
    _make_importable(os.path.dirname(__file__), sys.argv[1])
    from strata_kernel import installed

    installed.add_root(sys.argv[1])
    installed.cache_bytecode()

    import json
    import socket

    from strata_kernel.kernel import supervisor

    lifeline = socket.socket(fileno=int(sys.argv[2]))
    with lifeline.makefile("rb", buffering=0) as reader:
        order = json.loads(reader.readline())
    del sys.argv[1:]
    for name in order["unset"]:
        del os.environ[name]
    requests = socket.socket(fileno=order["requests"]) if order["requests"] else None
    ward = supervisor.guard(lifeline, order["directory"], parent_of_kernels=requests)

    from strata_kernel.kernel import forkserver, startup

    kernel = startup.build_kernel(ward, order["directory"])
    if requests:
        lifeline.close()
        forkserver.ForkServer(kernel, requests).serve()
    else:
        startup.run_kernel(kernel, ward, order, order["modules"])


if __name__ == "__main__":
    main()
