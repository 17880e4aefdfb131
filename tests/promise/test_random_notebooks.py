import asyncio

from tests.promise.random_notebooks import play_seeds


def test_every_ready_cell_of_random_notebooks_matches_a_plain_run(tmp_path):
    assert asyncio.run(play_seeds(range(25), tmp_path.resolve())) > 500
