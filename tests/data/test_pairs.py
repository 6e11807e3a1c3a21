import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from lessjob.data.example import BadRow
from lessjob.errors import DataError
from lessjob.job.data import Data
from tests.data.support import CHATML, chat, encoder_for, jsonl, read_file, seen, supervised
from tests.data.test_read import SEEDED, as_csv, as_parquet, shouted


def turns(*texts):
    return chat(*texts)["messages"]


def said(text):
    return [{"role": "assistant", "content": text}]


def transcript(*texts):
    return "".join(f"\n\n{('Human', 'Assistant')[n % 2]}: {text}" for n, text in enumerate(texts))


def sharegpt(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


def both(items):
    """All that ranking uses of each pair."""
    return seen(items), [(e.rejected.tokens.tolist(), e.rejected.mask.tolist(), e.wanted) for e in items]


def containers(rows):
    return {
        "a.jsonl": jsonl(rows),
        "a.csv": as_csv(rows),
        "pandas.csv": as_csv(rows, cell=repr),
        "a.parquet": as_parquet(rows),
        "shouted.jsonl": jsonl(shouted(rows)),
    }


Q, GOOD, POOR = 'Add:\n\n"2", 2', "Four, é.\n\nDone.", "Five."
EARLIER = ("Hi", "Hello.", Q)
PAIR = {"prompt": Q, "chosen": GOOD, "rejected": POOR}
ANSWERS = {"chosen": GOOD, "rejected": POOR}
WHOLE = {"chosen": turns(Q, GOOD), "rejected": turns(Q, POOR)}
LONG = {"chosen": turns(*EARLIER, GOOD), "rejected": turns(*EARLIER, POOR)}
OPENAI = {"preferred_output": said(GOOD), "non_preferred_output": said(POOR)}
SYSTEM = [{"role": "system", "content": "Be brief."}]
BRIEF = {name: SYSTEM + side for name, side in WHOLE.items()}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Adds."}}]
FORMS = {
    "conversational": (PAIR, {"prompt": turns(Q), "chosen": said(GOOD), "rejected": said(POOR)}),
    "turns and texts": (PAIR, {"prompt": turns(Q), **ANSWERS}),
    "implicit": (PAIR, WHOLE),
    "implicit texts": (
        {"prompt": "The sea is", "chosen": " blue.", "rejected": " black."},
        {"chosen": "The sea is blue.", "rejected": "The sea is black."},
    ),
    "implicit lines": (
        {"prompt": "Name a tree.\n\n", "chosen": "Larch.", "rejected": "Lark."},
        {"chosen": "Name a tree.\n\nLarch.", "rejected": "Name a tree.\n\nLark."},
    ),
    "no spaces": (
        {"prompt": "大海是", "chosen": "蓝", "rejected": "黑"},
        {"chosen": "大海是蓝", "rejected": "大海是黑"},
    ),
    "repeated": (LONG, {"prompt": turns(*EARLIER), **LONG}),
    "last question repeated": (LONG, {"prompt": Q + "\n", **LONG}),
    "ultrafeedback": (PAIR, {"prompt": Q, "prompt_id": "f0", **WHOLE, **chat(Q, GOOD), "score_chosen": 8.0}),
    "messages with the answer": (PAIR, {**chat(Q, GOOD), **ANSWERS}),
    "hh": (LONG, {"chosen": transcript(*EARLIER, GOOD), "rejected": transcript(*EARLIER, POOR)}),
    "hh and prompt": (PAIR, {"prompt": Q, "chosen": transcript(Q, GOOD), "rejected": transcript(Q, POOR)}),
    "hh split": (
        LONG,
        {"prompt": transcript(*EARLIER, "").rstrip(), "chosen": f" {GOOD}", "rejected": f" {POOR}"},
    ),
    "alpaca": (LONG, {"instruction": "Add:", "input": '"2", 2', "history": [["Hi", "Hello."]], **ANSWERS}),
    "sharegpt": (
        LONG,
        {
            "conversations": sharegpt(*EARLIER),
            "chosen": sharegpt(Q, GOOD)[1],
            "rejected": sharegpt(Q, POOR)[1],
        },
    ),
    "orca": (BRIEF, {"system": "Be brief.", "question": Q, **ANSWERS}),
    "system only in the prompt": (BRIEF, {"prompt": SYSTEM + turns(Q), **WHOLE}),
    "openai": (
        {**LONG, "tools": TOOLS},
        {"input": {"messages": turns(*EARLIER), "tools": TOOLS, "parallel_tool_calls": True}, **OPENAI},
    ),
    "flattened openai": (PAIR, {"input.messages": turns(Q), **OPENAI}),
    "labelled true": (PAIR, {**PAIR, "kto_tag": True}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_pair_gets_the_same_id_tokens_and_masks_in_every_form_and_container(read, form):
    plain, row = FORMS[form]
    clean = both(read(jsonl([plain])))
    for name, content in containers([row]).items():
        if not (name == "shouted.jsonl" and form == "openai"):  # a tool's keys are the model's to read
            assert both(read(content, name)) == clean, name
    assert json.loads(read(as_csv([row], cell=repr), "a.csv")[0].given) == {
        name: str(value) if isinstance(value, float) else value for name, value in row.items()
    }


def test_each_side_is_read_as_an_ordinary_row_and_the_id_comes_from_both(read):
    swapped = {"prompt": Q, "chosen": POOR, "rejected": GOOD}
    items = read(jsonl([chat(Q, GOOD), PAIR, chat(Q, POOR), swapped, {**PAIR, "rejected": "Six."}]))
    good, pair, poor, *_ = items
    for side, plain in ((pair, good), (pair.rejected, poor)):
        assert side.messages == plain.messages
        assert (side.tokens.tolist(), side.mask.tolist()) == (plain.tokens.tolist(), plain.mask.tolist())
    assert (good.rejected, len({item.content for item in items})) == (None, 5)
    assert pair.id == "7d87a3eb8600d639"  # an id made from content never changes


def test_only_the_answers_after_the_sides_part_are_supervised(tmp_path):
    encoder = encoder_for(tmp_path, CHATML)
    row = {"chosen": turns("a", "A", "b", "B", "c", "C"), "rejected": turns("a", "A", "b", "X")}
    (pair,) = read_file(encoder, tmp_path / "a.jsonl", jsonl([row]))
    assert supervised(encoder, pair) == ["B<|im_end|>", "C<|im_end|>"]
    assert supervised(encoder, pair.rejected) == ["X<|im_end|>"]


@pytest.mark.parametrize(
    "sides", [('{"a": 1}', "[]"), ("True", "False"), ("1", "0"), (transcript("a", "b"), transcript("a", "c"))]
)
def test_answers_that_look_like_something_else_stay_text(read, sides):
    row = {"prompt": Q, "chosen": sides[0], "rejected": sides[1]}
    (pair,) = read(as_csv([row]), "a.csv")
    assert (pair.messages[-1]["content"], pair.rejected.messages[-1]["content"]) == sides
    assert json.loads(pair.given) == row


BROKEN = [
    ({"prompt": Q, "chosen": GOOD}, "no `rejected`"),
    ({**chat(Q, GOOD), "rejected": POOR}, "no `chosen`"),
    ({"input": chat(Q), "preferred_output": said(GOOD)}, "no `non_preferred_output`"),
    ({**PAIR, "chosen": None}, "`chosen` is empty"),
    ({**PAIR, "rejected": " \n"}, "`rejected` is empty"),
    ({**WHOLE, "rejected": []}, "`rejected` is empty"),
    ({**WHOLE, "rejected": "[]"}, "`rejected` is empty"),
    ({**PAIR, "chosen": "", "rejected": ""}, "`chosen` and `rejected` are empty"),
    ({**WHOLE, "rejected": turns(Q, "")}, "`rejected`: turn 2: the answer is empty"),
    ({"chosen": transcript(Q, GOOD), "rejected": transcript(Q, "")}, "the answer is empty"),
    ({**WHOLE, "rejected": turns(Q)}, "`rejected` ends before the sides part"),
    ({**WHOLE, "rejected": turns("Other?", POOR)}, "different prompts, from turn 1"),
    ({**WHOLE, "prompt": "Other?"}, "another question than `prompt`"),
    ({**chat(Q, "Three."), **ANSWERS}, "`messages` ends in an answer"),
    ({**PAIR, "prompt": ""}, "`prompt` is empty"),
    (ANSWERS, "no shared prompt"),
    ({"chosen": "It is sound.", "rejected": "It is weak."}, "Add a `prompt`"),
    ({**WHOLE, "rejected": POOR}, "no shared prompt"),
    (
        {"task": Q, "chosen": "It is 4", "rejected": "It is 5"},
        "prompt: task, chosen: chosen, rejected: rejected",
    ),
    ({"question": Q, "passage": "Words", **ANSWERS}, "prompt: [passage, question], chosen: chosen"),
    ({**PAIR, "rejected": GOOD}, "are the same"),
    ({"chosen": GOOD, "rejected": GOOD}, "are the same"),
    ({**PAIR, "kto_tag": False}, "it is a pair, and its `kto_tag` is false"),
    ({**PAIR, "images": ["a.png"]}, "only text"),
    ({**PAIR, "rejected": [{"role": "critic", "content": "a"}]}, "`rejected`: turn 1: unknown role"),
    ({**chat(Q, GOOD), "kto_tag": "maybe"}, "Use true or false"),
    ({"prompt": Q, "completion": GOOD, "kto_tag": True, "label": False}, "disagree"),
]


@pytest.mark.parametrize(("row", "cause"), BROKEN)
def test_a_broken_pair_is_named_by_line_and_cause_and_spoils_no_other(read, row, cause):
    first, bad, last = read(jsonl([PAIR, row, LONG]))
    assert both([first, last]) == both(read(jsonl([PAIR, LONG])))
    assert (bad.origin, bad.truncated) == ("rows.jsonl:2", False)
    assert cause in bad.reason


def test_a_pair_must_still_be_one_after_rendering_and_truncation(tmp_path, monkeypatch):
    monkeypatch.setattr("lessjob.data.encode.MAX_ROW_TOKENS", 40)
    thought = {"content": "a", "reasoning_content": "Hm."}
    rows = [
        {"prompt": "q", "chosen": "a" * 50, "rejected": "b" * 60},
        {"prompt": "q", "chosen": "a" * 50 + "b", "rejected": "a" * 50 + "c"},
        {"chosen": turns("q", thought), "rejected": turns("q", "a")},
        {"prompt": "q" * 50, "chosen": "a", "rejected": "b"},
        {"chosen": turns("q", "a"), "rejected": turns("q", {"content": "b" * 50, "weight": 0}, "r", "c")},
    ]
    cut, *bad = read_file(encoder_for(tmp_path, CHATML, max_len=40), tmp_path / "a.jsonl", jsonl(rows))
    assert (len(cut.rejected.tokens), cut.rejected.cut_tokens) == (40, cut.cut_tokens + 10)
    causes = [
        "same in the 40 tokens",
        "template leaves out",
        "chosen side: it has",
        "rejected side: it has",
    ]
    assert [cause in row.reason for cause, row in zip(causes, bad, strict=True)] == [True] * 4
    assert [row.truncated for row in bad] == [False, False, True, True]


@pytest.mark.parametrize("column", ["label", "kto_tag"])
@pytest.mark.parametrize(
    "row",
    [
        chat(Q, GOOD),
        {"prompt": Q, "completion": GOOD},
        {"prompt": turns(Q), "completion": said(GOOD)},
        {"instruction": Q, "output": GOOD},
        {"question": Q, "answer": GOOD},
        {"text": GOOD},
    ],
)
def test_a_false_label_negates_a_row_only_in_kto_shape_or_a_named_column(read, row, column):
    rows = [{**row, column: label} for label in (False, True)]
    is_preference = column == "kto_tag" or "completion" in row
    for name, content in containers(rows).items():
        items = read(content, name, columns={"label": column})
        assert seen(items) == seen(read(jsonl([row, row]))), name
        assert [item.wanted for item in items] == [False, True], name
        assert [item.wanted for item in read(content, name)] == [not is_preference, True], name
    assert [json.loads(item.given) for item in read(as_csv(rows), "a.csv", columns={"label": column})] == rows


@pytest.mark.parametrize(
    ("extra", "data", "wanted"),
    [
        ({"label": False}, {}, True),
        ({"label": " FALSE"}, {"columns": {"label": "label"}}, False),
        ({"label": "negative"}, {}, True),
        ({"label": 0}, {}, True),
        ({"label": [False]}, {}, True),
        ({"kto_tag": 0}, {}, False),
        ({"label": False}, {"traitField": "Label"}, True),
        ({"label": False}, {"columns": {"subtask": "label"}}, True),
        ({"label": False}, {"columns": {"label": "none"}}, True),
        ({"label": True, "vote": {"up": 0}}, {"columns": {"label": "vote.up"}}, False),
        ({"chosen": None, "rejected": ""}, {}, True),
        ({"chosen": True, "rejected": "false"}, {}, True),
        ({"rejected": 0}, {}, True),
        ({"chosen": "by Ann"}, {"traitField": "chosen"}, True),
    ],
)
def test_other_uses_of_the_names_are_metadata(read, extra, data, wanted):
    (row,) = read(jsonl([chat(Q, GOOD, **extra)]), **data)
    assert (row.id, row.rejected, row.wanted) == (read(jsonl([chat(Q, GOOD)]))[0].id, None, wanted)


def test_zero_or_one_beside_a_prompt_and_completion_is_not_guessed(read):
    rows = [{"prompt": Q, "completion": GOOD, "label": label} for label in (0, 1)]
    for name, content in containers(rows).items():
        for bad in read(content, name):
            assert "{label: label}" in bad.reason and "{label: none}" in bad.reason
        assert [e.wanted for e in read(content, name, columns={"label": "label"})] == [False, True]
        assert [e.wanted for e in read(content, name, columns={"label": "none"})] == [True, True]


def test_a_mapping_reads_other_pairs_and_leaves_known_shapes_alone(read):
    columns = {"prompt": "task", "chosen": "response", "rejected": "no.text"}
    rows = [{"task": Q, "response": GOOD, "no": {"text": POOR}}, PAIR, {"prompt": Q, "response": GOOD}]
    mapped, known, plain, lacking = read(jsonl([*rows, {"task": Q, "response": GOOD}]), columns=columns)
    assert (mapped.content, plain.rejected) == (known.content, None)
    assert "no `no.text`" in lacking.reason
    assert read(jsonl([PAIR]), columns={"prompt": "prompt", "completion": "gold"})[0].content == known.content


def test_a_mapping_can_read_the_chosen_side_alone(read):
    plain = seen(read(jsonl([chat(Q, GOOD)])))
    assert seen(read(jsonl([PAIR]), columns={"prompt": "prompt", "completion": "chosen"})) == plain
    assert seen(read(jsonl([WHOLE]), columns={"messages": "chosen"})) == plain


@pytest.mark.parametrize("columns", [{"chosen": "a"}, {"chosen": "a", "rejected": "a"}, {"prompt": "a"}])
def test_half_a_mapping_is_refused(columns):
    with pytest.raises(ValidationError, match="go together"):
        Data.model_validate({"columns": columns})


@pytest.mark.parametrize(
    ("row", "hint"),
    [
        ({"task": Q, "good": GOOD, "bad": POOR}, "prompt: task, chosen: good, rejected: bad"),
        (
            {"rejectedChat": turns(Q, POOR), "chosenChat": turns(Q, GOOD)},
            "chosen: chosenChat, rejected: rejectedChat",
        ),
        ({"task": Q, "dispreferred": POOR}, "prompt: …, chosen: …, rejected: dispreferred"),
        ({"task": Q, "response_j": GOOD, "response_k": POOR}, "prompt: …, completion: …"),
        ({"chat_a": turns(Q, POOR), "chat_b": turns(Q, GOOD)}, "messages: …"),
        ({"task": Q, "reply": POOR, "label": "false"}, "prompt: task, completion: reply"),
    ],
)
def test_no_hint_supervises_what_may_be_a_rejected_answer(read, row, hint):
    with pytest.raises(DataError) as caught:
        read(jsonl([row]))
    assert "{columns: {" + hint + "}}" in str(caught.value)


_VALUES = st.sampled_from(
    [
        *(
            None,
            False,
            0,
            "",
            " ",
            "a b",
            "a c",
            "[]",
            "{}",
            "\ud800 a",
            [],
            {},
            [1],
            [[]],
            chat(),
            chat(Q),
            SYSTEM,
        ),
        *(
            said(GOOD),
            said(GOOD)[0],
            turns(Q),
            turns(Q, GOOD),
            turns(Q, POOR),
            transcript(Q, ""),
            transcript("", "a"),
        ),
    ]
)
_OTHERS = st.sampled_from(
    ["prompt", "messages", "input", "question", "history", "system", "label", "kto_tag"]
)


@settings(SEEDED, max_examples=400)
@given(_VALUES, _VALUES, st.dictionaries(_OTHERS, _VALUES, max_size=2))
def test_any_pair_gives_exactly_one_example_or_bad_row(read, chosen, rejected, others):
    row = {"id": "x", "chosen": chosen, "rejected": rejected, **others}
    _, item = read(jsonl([PAIR]) + json.dumps(row).encode())
    assert item.reason if isinstance(item, BadRow) else (item.rejected or item).mask.any()
