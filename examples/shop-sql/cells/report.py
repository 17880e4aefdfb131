files = sorted(path.name for path in data.iterdir())
print(f"{len(short)} of {len(sales)} best sellers need restocking, going by {', '.join(files)}")
