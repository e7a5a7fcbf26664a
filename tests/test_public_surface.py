import pytest

from public_surface import PACKAGES, recorded, surface


@pytest.mark.parametrize("package", PACKAGES)
def test_the_public_surface_is_the_recorded_one(package, tmp_path):
    now, promised = surface(package, tmp_path), recorded(package)
    assert sorted(promised - now) == [], "Users rely on these. Bring them back."
    assert sorted(now - promised) == [], "Make these private, or run tests/public_surface.py to promise them."
