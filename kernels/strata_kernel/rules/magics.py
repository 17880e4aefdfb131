"""What IPython's magics do. One that is not in `KNOWN` may read and bind any variable."""

from strata_kernel.rules import words

# These run their line or body as Python. Under `BIND_LOCALLY`, what it binds is discarded.
RUN_CODE = words("time timeit prun memit capture debug pdb")
BIND_LOCALLY = words("timeit")
# These run a Python file, which may read and bind any variable.
RUN_FILE = words("run")
# These read the variables that their line names.
INSPECT = words("pinfo pinfo2 pdoc pdef psource pfile pycat page config")
# These read, or bind, any variable.
READ_ANYTHING = words("who whos who_ls psearch history hist tb")
BIND_ANYTHING = words("pylab")
# A cell that is only one of these words is the magic, although it is also valid Python.
BARE_WORDS = words("who whos who_ls")
# These configure IPython itself.
CONFIGURE = words(
    """config load_ext reload_ext unload_ext xmode precision autoreload aimport alias unalias
    alias_magic automagic autocall autoawait pprint doctest_mode colors gui pylab"""
)
# These set, or read, the working folder or the environment.
SET_PROCESS_STATE = words("cd pushd popd env set_env")
READ_PROCESS_STATE = words("pwd env")
# These run a command or write a file, so their words may be paths.
SHELL = words(
    """system sx bash sh script perl ruby python python3 pypy writefile file ls cat cp mv rm mkdir
    rmdir more less man pip uv conda mamba micromamba"""
)
KNOWN = words(
    "html HTML latex markdown javascript js svg SVG lsmagic magic quickref pwd matplotlib"
).union(RUN_CODE, RUN_FILE, INSPECT, READ_ANYTHING, CONFIGURE, SET_PROCESS_STATE, SHELL)


def configures_ipython(name: str, line: str) -> bool:
    return name in CONFIGURE or (name == "matplotlib" and line.strip() not in ("inline", ""))
