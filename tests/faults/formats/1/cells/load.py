prices = list(range(1000))
