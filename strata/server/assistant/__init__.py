"""The web UI's assistant: a model that uses the tool table, under the eyes of whoever asked."""
