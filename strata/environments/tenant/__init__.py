"""What all of one tenant's sandboxes share: Linux namespaces, a network and limits."""
