import csv

with open("recipes.csv", encoding="utf-8") as file:
    recipes = {row["dish"]: int(row["minutes"]) for row in csv.DictReader(file)}
recipes
