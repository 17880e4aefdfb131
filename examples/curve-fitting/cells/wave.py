# @variant shape wave
feature = lambda x: 1 - math.cos(x)
