"""The kernel process: its supervisor, start-up, fork server, request loop, shell and output."""
