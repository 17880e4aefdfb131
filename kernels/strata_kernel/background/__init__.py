"""Writing large blobs after their cell is ready. Linux only.

The kernel makes a frozen copy of its process, whose memory no later cell can change, and its
supervisor writes the blobs from that memory. Readers wait for them: see `common.drafts`.

Freezing slows the next cell, so a value that is quicker to make again than to write is read from
the running kernel instead. If it has changed by then, its hash shows that, and it is not stored.
"""
