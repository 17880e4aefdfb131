"""Things that libraries and users rely on in ipykernel."""

import concurrent.futures

import pytest

from tests.support.kernels import open_kernel, printed, run


async def test_a_semicolon_hides_a_result_without_ipythons_help(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        # IPython has had this method only since 8.10.
        await printed(kernel, "get_ipython().displayhook.semicolon_at_end_of_expression = None")
        for code, count in [("1;", 0), ("1;  # why\n\n", 0), ("1; 2", 1), ("';'  # ;", 1)]:
            ran = await run(kernel, code)
            assert (ran.content["status"], len(ran.of("execute_result"))) == ("ok", count), code


async def test_descriptor_1_can_be_sent_to_sys_stdout(tmp_path):
    """As `wurlitzer.sys_pipes` does, which refuses if the two are the same."""
    code = """\
import os, sys
assert sys.stdout.fileno() != sys.__stdout__.fileno()
saved = os.dup(1)
os.dup2(sys.stdout.fileno(), 1)
os.write(1, b"native")
os.dup2(saved, 1)"""
    async with open_kernel(tmp_path) as kernel:
        assert await printed(kernel, code) == "native"


@pytest.mark.skipif("InterpreterPoolExecutor" not in dir(concurrent.futures), reason="needs 3.14")
async def test_a_pool_of_interpreters(tmp_path):
    code = """\
from concurrent.futures import InterpreterPoolExecutor
def square(n): return n * n
with InterpreterPoolExecutor(1) as pool:
    print(list(pool.map(square, [2, 3])), pool.submit(pow, 2, 5).result())"""
    async with open_kernel(tmp_path) as kernel:
        assert await printed(kernel, code) == "[4, 9] 32"


async def test_main_has_a_modules_own_names(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        shown = await printed(kernel, "print(__doc__[:21], __spec__, __package__, __loader__)")
        assert shown == "Automatically created None None None"
