total = sum(prices) * rate
print('total', total)
{'total': total}
