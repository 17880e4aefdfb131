best = min(error, key=error.get)
search = {"power": 2.0, "step": 0.5}
print("best shape:", best)
