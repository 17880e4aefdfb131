# @loop max_iter=30 carry=search
# @loop_until search["step"] < 0.01
nearby = [search["power"] + move * search["step"] for move in (-1, 0, 1)]
power = min(nearby, key=lambda p: fit(lambda x: x**p)[1])
search = {"power": power, "step": search["step"] / 2}
Markdown(f"The best power is about **{power:.1f}**.")
