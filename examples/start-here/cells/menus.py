import itertools
import time

time.sleep(2)  # Stands for real work.
menus = [pair for pair in itertools.combinations(recipes, 2) if sum(map(recipes.get, pair)) <= minutes]
