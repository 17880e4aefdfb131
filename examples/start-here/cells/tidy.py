recipes.pop("cassoulet")  # Not on a weekday.
len(recipes)
