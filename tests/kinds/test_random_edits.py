"""After any edits, runs and reopens, a loop above a sweep gives what plain Python gives."""

import copy
import random

import pytest

SWEEP = '[[variant_group]]\ngroup = "g"\nactive = "a"\nmode = "sweep"\n'
SEED = "import random\nrandom.seed({})\nn = 1\nrows = [1]\nalias = rows\nx = y = 0"
STEPS = [
    "n += {}",
    "rows.append(n + {})",
    "alias[0] += {}",
    "rows = rows + [{}]",
    "alias = rows; n += len(alias) + {}",
    "n += random.randrange(9 + {})",
    "n = sum(alias) % (7 + {})",
]
ENDINGS = ["x = [n, *rows]", "x = rows", "x = alias", "x = [6 // (n % 3)]"]
FOLLOWERS = ["y = sum(x) + n", "x.append(n); y = list(x)", "y = [*x, 6 // (len(x) % 3)]"]


def steps(rng):
    return "\n".join(rng.choice(STEPS).format(rng.randrange(3)) for _ in range(rng.randint(1, 2)))


def new_body(rng, cell):
    if cell in "abc":  # Each binds `n`, so that it is the variant's own.
        return f"{steps(rng)}\nn += 0\n{rng.choice(ENDINGS)}"
    return {"seed": SEED.format(rng.randrange(2)), "loop": steps(rng)}.get(cell) or rng.choice(
        FOLLOWERS
    )


def source(cell, body, limit):
    notes = {"seed": "", "loop": f"# @loop max_iter={limit} carry=n", "each": "# @per_variant"}
    return f"{notes.get(cell, f'# @variant g {cell}')}\n{body}"


def expected(bodies, limit):
    start = {}
    for code in (bodies["seed"], *[bodies["loop"]] * limit):
        exec(code, {"random": random}, start)
    del start["random"]
    state, found = random.getstate(), {}
    for variant in "abc":
        names = copy.deepcopy(start)
        random.setstate(state)
        try:
            exec(f"{bodies[variant]}\n{bodies['each']}", {"random": random}, names)
        except ZeroDivisionError:
            continue
        found[variant] = names["y"]
    return found


@pytest.mark.parametrize("seed", range(3))
async def test_the_result_is_that_of_a_fresh_run(study, seed):
    rng, limit = random.Random(seed), 2
    bodies = {cell: new_body(rng, cell) for cell in ("seed", "loop", "a", "b", "c", "each")}
    cells = {cell: source(cell, body, limit) for cell, body in bodies.items()}
    nb = await study({**cells, "show": "print(y)"}, SWEEP)
    for _ in range(25):
        cell = rng.choice(list(bodies))
        if rng.random() < 0.25:
            cell, limit = "loop", rng.randint(1, 4)
        else:
            bodies[cell] = new_body(rng, cell)
        nb.edit(cell, source(cell, bodies[cell], limit))
        if rng.random() < 0.1:
            await nb.reopen()
        if rng.random() < 0.4:
            await nb.run(rng.choice(list(bodies)), rng.choice(["normal", "rerun"]))
        if nb.status("show") != "ready" and rng.random() < 0.3:
            continue
        shown = (await nb.run("show")).console("stdout")
        assert eval(shown or "{}") == expected(bodies, limit), (bodies, limit)
