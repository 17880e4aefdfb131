prices[1000]
