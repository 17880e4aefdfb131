import math
import random
import statistics

random.seed(7)
xs = [3 * i / points for i in range(points)]
ys = [1.5 * x**2.2 + random.gauss(0, noise) for x in xs]


def fit(feature):
    """The best scale for a feature, and the error that is left."""
    values = [feature(x) for x in xs]
    scale = statistics.linear_regression(values, ys, proportional=True).slope
    return scale, math.dist([scale * value for value in values], ys) / math.sqrt(len(ys))
