from functools import cache

import pytest

from tests.images import seeing


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """Gives the folder of a family's tiny model."""
    return cache(lambda family="idefics3": seeing.save(tmp_path_factory.mktemp(family), family))
