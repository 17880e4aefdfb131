"""The script that puts a reaper above any kernel's own command. It needs only the standard library.

Its arguments are a private folder, the lifeline, a file for standard error, and that command.
"""

import os
import runpy
import signal
import socket
import sys


def main(directory: str, lifeline: str, log: str, *command: str) -> None:
    reaper = runpy.run_path(os.path.join(os.path.dirname(__file__), "kernel", "supervisor.py"))
    reaper["guard"](socket.socket(fileno=int(lifeline)), directory)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Nobody drains the reaper's pipes.
    os.dup2(int(log), 2)
    os.close(int(log))
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        os.write(2, f"{command[0]}: {error.strerror}".encode(errors="replace"))
        os._exit(127)


if __name__ == "__main__":
    main(*sys.argv[1:])
