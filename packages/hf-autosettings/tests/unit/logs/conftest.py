import pytest


@pytest.fixture
def write(tmp_path):
    def to_file(text, name="train.log"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return to_file
