"""A kernel's process, which is shared with the relays that start kernels elsewhere."""

from strata_kernel.process import KernelDied, KernelProcess, Process

__all__ = ["KernelDied", "KernelProcess", "Process"]
