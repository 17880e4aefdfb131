"""Language models: which one to ask, and a streamed conversation with it."""
