import pytest

from tests.data.support import encoder_for, read_file, stock


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    """The encoder for one of trl's templates, by name."""
    made = {}

    def get(name, **args):
        key = name, *args.items()
        if key not in made:
            made[key] = encoder_for(tmp_path_factory.mktemp("model"), stock(name), args=args)
        return made[key]

    return get


@pytest.fixture
def read(encoders, tmp_path):
    """Read a file's content with a template that shows reasoning and tools."""
    return lambda content, name="rows.jsonl", **data: read_file(
        encoders("qwen3"), tmp_path / name, content, **data
    )
