"""Seeing the files that native code and child processes use, through their system calls.

On Linux, a seccomp filter stops each call that takes a path until the kernel's supervisor has
noted it in a shared log. The call then goes ahead unchanged.
"""
