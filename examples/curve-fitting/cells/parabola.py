# @variant shape parabola
feature = lambda x: x**2
