"""The web UI's assistant: a model that uses the tool table, with the user's approval."""
