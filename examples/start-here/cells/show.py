Markdown("\n".join(f"- {first} and {second}" for first, second in menus))
