import json

import pytest

from lessjob.data.mends import AsStored, may_be_readable, may_differ
from lessjob.job.data import Data
from tests.data.support import chat

TURNS = chat("q", "a")["messages"]
TOOL = {"name": "f", "description": "Adds."}


@pytest.mark.parametrize(
    ("given", "stored", "differs"),
    [
        (chat("q", "a", id=1, source="s"), TURNS, False),
        ({"instruction": "q", "input": "", "output": "a"}, TURNS, False),
        (chat("q", "<think>x</think>a"), None, False),
        (chat("q", "a", tools=[{"type": "function", "function": TOOL}]), TURNS, False),
        (chat("q", "a", tools=[TOOL | {"input_schema": {}}]), TURNS, True),
        (chat("q", "x</think>a"), None, True),
        (chat("q", "a<|im_end|>"), None, True),
        (chat("q", {"content": "a", "loss": False}), TURNS, True),
        (chat("q", "a", label=False), TURNS, False),
        (chat("q", "a", kto_tag=False), TURNS, True),
        (chat("q", "a", rejected_response="b"), TURNS, True),
        (chat("q", "a", **{"Trait Id": "t"}), TURNS, True),
        ({"prompt": "q", "response": "a", "passage": "Some words."}, TURNS, True),
        ({"instruction": "q", "input": "NA", "output": "a"}, chat("q\n\nNA", "a")["messages"], True),
    ],
)
def test_a_stored_row_is_doubted_only_if_a_mend_may_bear_on_it(given, stored, differs):
    row = AsStored("a.csv:2", json.dumps(given).encode(), stored or given["messages"], None, True)
    assert may_differ(row, Data()) == differs


def test_a_skipped_row_is_doubted_only_if_its_kind_is_read_today():
    assert may_be_readable("turn 2: a part is of type 'tool_use', and only text can be ranked")
    assert not may_be_readable("turn 1: a part is of type 'image_url', and only text can be ranked")
    assert not may_be_readable("not valid JSON: Unterminated string starting at column 9")
