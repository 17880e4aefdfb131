"""jupyter_console, as `strata console` runs it in a process of its own."""

from __future__ import annotations

from jupyter_console.app import ZMQTerminalIPythonApp


class ConsoleApp(ZMQTerminalIPythonApp):
    """A Jupyter console on a kernel that its parent process, `strata console`, owns."""

    def init_shell(self) -> None:
        """Leave on `exit` in any language, whatever the kernel would make of it."""
        super().init_shell()
        shell, run = self.shell, self.shell.run_cell

        def run_cell(cell: str, store_history: bool = True) -> None:
            if cell.strip().removesuffix("()") in ("exit", "quit"):
                shell.ask_exit()
            else:
                run(cell, store_history)

        shell.run_cell = run_cell
        shell.kernel_is_complete_timeout = 5  # One late answer ends multi-line editing for good.
        shell.own_kernel = True  # Otherwise it prints that the kernel stays alive.

    def handle_sigint(self, *arguments: object) -> None:
        """The parent process gets the same signal, and interrupts the kernel."""
        if not self.shell._executing:
            raise KeyboardInterrupt

    def init_banner(self) -> None:
        """The parent process has already printed a heading."""


if __name__ == "__main__":
    ConsoleApp.launch_instance()
