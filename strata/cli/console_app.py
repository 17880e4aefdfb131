"""jupyter_console, as `strata console` runs it in a process of its own."""

from __future__ import annotations

from jupyter_console.app import ZMQTerminalIPythonApp


class Console(ZMQTerminalIPythonApp):
    def init_shell(self) -> None:
        """Leave on `exit` in any language, whatever the kernel would make of it."""
        super().init_shell()
        shell, run = self.shell, self.shell.run_cell

        def run_cell(cell: str, store_history: bool = True) -> None:
            is_exit = cell.strip().removesuffix("()") in ("exit", "quit")
            shell.ask_exit() if is_exit else run(cell, store_history)

        shell.run_cell = run_cell
        shell.kernel_is_complete_timeout = 5  # One late answer ends multi-line editing for good.
        shell.own_kernel = True  # Or it would say, as it leaves, that the kernel lives on.

    def handle_sigint(self, *arguments: object) -> None:
        """Our parent has the kernel, and interrupts it on the same signal."""
        if not self.shell._executing:
            raise KeyboardInterrupt

    def init_banner(self) -> None:
        """Our parent has said what this is."""


if __name__ == "__main__":
    Console.launch_instance()
