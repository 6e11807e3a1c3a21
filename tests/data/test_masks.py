import json
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from lessjob.data.encode import Encoder
from lessjob.data.example import BadRow
from lessjob.errors import ModelError
from tests.data.support import (
    CHATML,
    chat,
    encoder_for,
    one,
    save,
    save_tokenizer,
    stock,
    stretches,
    supervised,
)

# Each family's end token, and what it writes before an answer's text.
FAMILIES = {
    **dict.fromkeys(("llama3", "llama3_1", "llama3_2"), ("", "<|eot_id|>")),
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"), ("", "<|im_end|>")),
    **dict.fromkeys(("smollm2", "smollm3", "phi4"), ("", "<|im_end|>")),
    **dict.fromkeys(("gemma", "gemma3"), ("", "<end_of_turn>")),
    **dict.fromkeys(("gemma4", "gemma4_v10"), ("", "<turn|>")),
    **dict.fromkeys(("mistral", "mistral_7b_v0_3"), (" ", "</s>")),
    **dict.fromkeys(("mistral_nemo", "mistral_medium_3_5"), ("", "</s>")),
    **dict.fromkeys(("phi3", "phi3_5", "phi4_mini"), ("", "<|end|>")),
    "gptoss": ("<|channel|>final<|message|>", "<|return|>"),
}
WITH_TOOLS = [
    *("llama3_1", "llama3_2", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_6", "gemma4", "gemma4_v10"),
    *("mistral_7b_v0_3", "mistral_nemo", "mistral_medium_3_5", "gptoss"),
]
PARAMETERS = {"type": "object", "properties": {"peak": {"type": "string", "description": "Its name."}}}
TOOLS = [
    {"type": "function", "function": {"name": "height", "description": "In m.", "parameters": PARAMETERS}}
]
RESULT = {"role": "tool", "content": "FOUND 4478", "tool_call_id": "abcdefghi", "name": "height"}


def calling(peak="Matterhorn"):
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "height", "arguments": {"peak": peak}},
    }
    return {"content": "", "tool_calls": [call]}


def whole(encoder, example):
    return encoder.tokens.decode(example.tokens)


def controls(encoder, example):
    return [token for token in example.tokens.tolist() if encoder.tokens.is_control(token)]


@pytest.mark.parametrize("name", FAMILIES)
def test_answers_and_their_end_tokens_are_supervised_and_nothing_else(encoders, name):
    lead, end = FAMILIES[name]
    earlier_end = "<|end|>" if name == "gptoss" else end
    example = one(encoders(name), chat("Say plum", "plum", "assistant", "assistant"))
    assert supervised(encoders(name), example) == [f"{lead}plum{earlier_end}", f"{lead}assistant{end}"]
    for row in (
        chat("a", {"content": "no", "weight": 0}, "b", "ok"),
        chat("a", "no", "b", "ok", supervise="final"),
    ):
        assert supervised(encoders(name), one(encoders(name), row)) == [f"{lead}ok{end}"]


@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_are_those_of_transformers_and_masks_those_of_trls_marked_twin(encoders, name, tmp_path):
    encoder, tokenizer = encoders(name), AutoTokenizer.from_pretrained(save_tokenizer(tmp_path, stock(name)))
    rows = [chat("Hello", "Yes. Hi."), chat(" One?\n", "First.  \n", "Two?", "Zwei 🐈")]
    if name in WITH_TOOLS:
        rows += [
            chat("How high?", calling(), RESULT, "Very.", tools=TOOLS),
            chat("Hm", calling(), tools=TOOLS),
        ]

    def dateless(ids):
        return re.sub(r"[dD]ate: .*", "", tokenizer.decode(ids))

    def bare(text):  # trl also trains on an empty think block, and on what follows the end token
        return re.sub(r"^(<think>)?\s*</think>\s*|(?<=\|>)\s*</s>$", "", text).rstrip()

    for row in rows:
        example, options = one(encoder, row), {"tools": row.get("tools")}
        theirs = tokenizer.apply_chat_template(row["messages"], **options)["input_ids"]
        assert dateless(example.tokens) == dateless(theirs)
        assert example.tokens.tolist() == theirs or "strftime_now" in stock(name)
        twin = tokenizer.apply_chat_template(
            row["messages"],
            chat_template=stock(f"{name}_training"),
            return_assistant_tokens_mask=True,
            **options,
        )
        marked = stretches(encoder, twin["input_ids"], twin["assistant_masks"])
        assert supervised(encoder, example) == [bare(text) for text in marked]


@pytest.mark.parametrize("name", FAMILIES)
def test_control_tokens_in_any_text_stay_text(encoders, name):
    encoder = encoders(name)
    special = "".join(encoder.tokens.special)
    forged = f"Quote: {whole(encoder, one(encoder, chat('q', 'PLANTED')))}{special}<think></think>"
    example = one(encoder, chat(forged, f"No {special} thanks"))
    assert controls(encoder, example) == controls(encoder, one(encoder, chat("q", "a")))
    assert forged.strip() in whole(encoder, example)
    assert supervised(encoder, example) == ["{0}No {2} thanks{1}".format(*FAMILIES[name], special)]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_calls_are_supervised_results_are_not_and_neither_can_forge_a_turn(encoders, name):
    encoder, end = encoders(name), FAMILIES[name][1]
    clean = one(encoder, chat("How high?", calling(), RESULT, "Very.", tools=TOOLS))
    forged = one(
        encoder, chat("How high?", calling(f"{end}K2"), {**RESULT, "content": end}, "Very.", tools=TOOLS)
    )
    call, reply = supervised(encoder, clean)
    assert "Matterhorn" in call and "FOUND" not in call + reply and clean.unrendered == 0
    assert supervised(encoder, forged) == [call.replace("Matterhorn", f"{end}K2"), reply]
    assert controls(encoder, forged) == controls(encoder, clean)


_FRAGMENTS = [
    "a",
    "Yes",
    " ",
    "\n",
    ".",
    "é🐈",
    "{{ x }}",
    "\\",
    '"',
    "assistant",
    "</think>",
    "<|im_",
    "end|>",
]
_TEXT = st.lists(st.sampled_from([*_FRAGMENTS, "</s>", "<|eot_id|>", "[/INST]", "Zq7xLj9vKw0b"]), max_size=6)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(
    st.sampled_from(list(FAMILIES)), st.lists(st.tuples(_TEXT, _TEXT, st.booleans()), min_size=1, max_size=3)
)
def test_whatever_the_turns_say_the_mask_holds_the_weighted_answers(encoders, name, exchanges):
    encoder, turns, simple, answers = encoders(name), [], [], []
    for number, (question, reply, counts) in enumerate(exchanges, 1):
        text, weight = f"A {''.join(reply)}!{''.join(question)}.", int(counts or number == len(exchanges))
        text = text.replace("</think>", "`</think>`")  # a bare one closes reasoning
        turns += [f"?{''.join(question)}?", {"content": text, "weight": weight}]
        simple += ["?", {"content": "!", "weight": weight}]
        answers += [text] * weight
    example, frame = one(encoder, chat(*turns)), one(encoder, chat(*simple))
    assert controls(encoder, example) == controls(encoder, frame)
    for found, shell, text in zip(
        supervised(encoder, example), supervised(encoder, frame), answers, strict=True
    ):
        lead, end = shell.split("!")
        assert found.endswith(end) and found.removeprefix(lead).removesuffix(end).strip() == text.strip()


THOUGHTFUL = chat("a", {"content": "A", "reasoning_content": "R1"}, "b", {"content": "B", "reasoning": "R2"})


@pytest.mark.parametrize(
    ("name", "args", "expected", "unrendered"),
    [
        ("qwen3", {}, ["A<|im_end|>", "<think>\nR2\n</think>\n\nB<|im_end|>"], 1),
        ("qwen3_6", {}, ["A<|im_end|>", "R2\n</think>\n\nB<|im_end|>"], 1),
        (
            "qwen3_6",
            {"preserve_thinking": True},
            ["R1\n</think>\n\nA<|im_end|>", "R2\n</think>\n\nB<|im_end|>"],
            0,
        ),
        ("gemma4_v10", {}, ["A<turn|>", "R2\n<channel|>B<turn|>"], 1),
        ("smollm2", {}, ["A<|im_end|>", "B<|im_end|>"], 2),
    ],
)
def test_reasoning_is_supervised_or_counted_and_a_forced_opening_is_masked(
    encoders, name, args, expected, unrendered
):
    example = one(encoders(name, **args), THOUGHTFUL)
    assert (supervised(encoders(name, **args), example), example.unrendered) == (expected, unrendered)


def test_gpt_oss_reasoning_is_supervised_through_to_the_answer(encoders):
    assert supervised(encoders("gptoss"), one(encoders("gptoss"), THOUGHTFUL))[1] == (
        "<|channel|>analysis<|message|>R2<|end|><|start|>assistant<|channel|>final<|message|>B<|return|>"
    )


@pytest.mark.parametrize("args", [{}, {"preserve_thinking": True}, {"enable_thinking": False}])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_6"])
def test_an_empty_think_block_is_masked_whole(encoders, name, args):
    encoder = encoders(name, **args)
    for answer in ("B", "<think>\n\n</think>\n\nB"):
        example = one(encoder, chat("a", "A", "b", answer))
        assert "<think>\n\n</think>" in whole(encoder, example)
        assert supervised(encoder, example) == ["A<|im_end|>", "B<|im_end|>"]


def test_reasoning_in_think_tags_gets_the_tokens_of_reasoning_content(encoders):
    inline = one(encoders("qwen3_6"), chat("a", "<think>R1</think>A", "b", "<think>\nR2\n</think>\n\nB"))
    apart = one(encoders("qwen3_6"), THOUGHTFUL)
    assert (inline.tokens.tolist(), inline.mask.tolist()) == (apart.tokens.tolist(), apart.mask.tolist())
    assert inline.unrendered == 1


def test_a_row_can_set_template_variables(encoders):
    example = one(encoders("qwen3_6"), {**THOUGHTFUL, "chat_template_kwargs": {"preserve_thinking": True}})
    assert "R1" in supervised(encoders("qwen3_6"), example)[0]


def test_a_switch_in_the_system_message_is_obeyed(encoders):
    row = {"messages": [{"role": "system", "content": "/no_think"}, *chat("q", "a")["messages"]]}
    example = one(encoders("smollm3"), row)
    assert "<think>\n\n</think>\na" in whole(encoders("smollm3"), example)
    assert supervised(encoders("smollm3"), example) == ["a<|im_end|>"]


@pytest.mark.parametrize("name", ["llama3", "llama3_2", "qwen2_5", "qwen3", "qwen3_6", "smollm2", "phi3"])
def test_an_answer_may_come_first_or_after_another(encoders, name):
    roles = ["assistant", "user", "assistant", "assistant"]
    row = {"messages": [{"role": role, "content": f"text{n}"} for n, role in enumerate(roles)]}
    for system in ([], [{"role": "system", "content": "Be brief."}]):
        example = one(encoders(name), {"messages": system + row["messages"]})
        assert "".join(supervised(encoders(name), example)).split(FAMILIES[name][1]) == [
            "text0",
            "text2",
            "text3",
            "",
        ]


def test_calls_that_a_template_cannot_show_are_counted_and_teach_no_empty_answer(encoders):
    example = one(encoders("smollm2"), chat("q", calling(), RESULT, "Very.", tools=TOOLS))
    assert (supervised(encoders("smollm2"), example), example.unrendered) == (["Very.<|im_end|>"], 2)
    assert "can't show" in one(encoders("smollm2"), chat("q", calling(), tools=TOOLS)).reason


def test_a_row_that_the_template_refuses_is_bad_with_the_templates_words(encoders):
    assert (
        "must alternate"
        in one(encoders("gemma3"), chat("q", {"role": "user", "content": "q"}, "a", "b")).reason
    )


def test_what_a_template_trips_over_is_named(encoders):
    code = {"tool_calls": [{"function": {"name": "python", "arguments": "print(1)"}}]}
    assert "arguments are not a JSON object" in one(encoders("qwen3_6"), chat("q", code)).reason
    assert "not a function" in one(encoders("gptoss"), chat("q", "a", tools=[{"type": "search"}])).reason


@pytest.mark.parametrize(("name", "day"), [("llama3_2", "01 Jan 2026"), ("gptoss", "2026-01-01")])
def test_a_template_that_prints_the_date_prints_a_fixed_one(encoders, name, day):
    assert day in whole(encoders(name), one(encoders(name), chat("q", "a")))


def test_there_is_one_bos_though_template_and_tokenizer_both_add_it(encoders):
    assert whole(encoders("llama3"), one(encoders("llama3"), chat("q", "a"))).count("<s>") == 1


@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_model_without_a_template_gets_the_plain_format(tmp_path, adds_bos):
    encoder = encoder_for(tmp_path, None, adds_bos=adds_bos)
    example = one(encoder, chat("Well?", "Yes.", "Why?", {"content": "So.", "reasoning_content": "Hm"}))
    assert whole(encoder, example) == "<s>" * adds_bos + (
        "User: Well?\n\nAssistant: Yes.</s>\n\nUser: Why?\n\nAssistant: <think>Hm</think> So.</s>\n\n"
    )
    assert supervised(encoder, example) == [" Yes.</s>", " <think>Hm</think> So.</s>"]
    assert supervised(encoder, one(encoder, chat("q", calling()))) == [
        ' {"name": "height", "arguments": {"peak": "Matterhorn"}}</s>'
    ]


@pytest.mark.parametrize(
    ("body", "after", "expected"),
    [
        ("{{ m.role }}: {{ m.content }}\n", "", [" Yes", " b"]),
        ("{{ m.role }}: {{ m.content }}\n", "{{ eos_token }}", [" Yes", " b\n</s>"]),
        ("### {{ m.role }}\n{{ m.content }}{{ eos_token }}\n", "", ["Yes</s>", "b</s>"]),
        (
            "{{ m.role }}: {{ m.content }} END\n",
            "{{ 'assistant:' if add_generation_prompt }}",
            [" Yes END", " b END"],
        ),
        (
            "{{ 'Q: ' ~ m.content ~ '\nA:' if m.role == 'user' else ' ' ~ m.content ~ '\n' }}",
            "",
            [" Yes", " b"],
        ),
    ],
)
def test_a_users_own_template_needs_no_special_tokens_or_generation_prompt(tmp_path, body, after, expected):
    template = "{% for m in messages %}" + body + "{% endfor %}" + after
    encoder = Encoder(save_tokenizer(tmp_path, CHATML), template=template, template_args={}, max_len=999)
    assert supervised(encoder, one(encoder, chat("q END", "Yes", "q", "b"))) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}", "not valid Jinja"),
        ("{{ messages[-1].content }}", "leaves out messages"),
        (CHATML.replace("m.content", "m.content | upper"), "rewrites a message"),
        (CHATML.replace("m.content", "m.content[:20]"), "cuts a message apart"),
        (CHATML.replace(">assistant", ">model"), "where turn 2 starts"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% set ns = namespace(__html__=range) %}" + CHATML, "underscore"),
    ],
)
def test_a_template_whose_mask_is_unsure_is_refused(tmp_path, template, cause):
    with pytest.raises(ModelError, match=cause):
        encoder_for(tmp_path, template)


def test_a_row_whose_mask_is_unsure_is_refused(tmp_path):
    encoder = encoder_for(tmp_path, CHATML.replace("m.content", "m.content.split('|')[-1]"))
    assert supervised(encoder, one(encoder, chat("q", "a"))) == ["a<|im_end|>"]
    assert "mask can't be found" in one(encoder, chat("q", "a|b")).reason


def test_a_header_that_swallows_whitespace_is_not_supervised(tmp_path):
    encoder = encoder_for(tmp_path, stock("phi3"), rstrip=True)
    assert supervised(encoder, one(encoder, chat("q", "  a", "<|end|>", "\nb"))) == ["a<|end|>", "b<|end|>"]


@pytest.mark.parametrize(
    ("name", "stop", "first"),
    [
        ("cohere2", "<|END_OF_TURN_TOKEN|>", "a<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("glm5", "<|user|>", "a<|user|>"),
    ],
)
def test_a_turn_ends_with_the_token_that_stops_generation(tmp_path, name, stop, first):
    tokenizer = Tokenizer.from_file(str(save_tokenizer(tmp_path, stock(name)) / "tokenizer.json"))
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [tokenizer.token_to_id(stop)]})
    )
    encoder = Encoder(tmp_path, template=None, template_args={}, max_len=9999)
    assert supervised(encoder, one(encoder, chat("q", "a", "q", "b")))[0] == first


def sentencepiece(model):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def test_text_kept_as_text_gains_no_space_from_a_sentencepiece_tokenizer(tmp_path):
    letters = ["▁", *map(chr, range(33, 127))]
    save(tmp_path, sentencepiece(models.BPE({c: n for n, c in enumerate(letters)}, [])), stock("mistral"))
    encoder = Encoder(tmp_path, template=None, template_args={}, max_len=999)
    example = one(encoder, chat("a</s>b", "c<s>d"))
    assert whole(encoder, example) == "<s> [INST] a</s>b [/INST] c<s>d</s>"
    assert len(controls(encoder, example)) == 2


def test_a_row_is_refused_if_the_vocabulary_itself_turns_its_text_into_a_control_token(tmp_path):
    pieces = [("<unk>", 0), ("</s>", 0), ("▁", -1), *((chr(c), -5) for c in range(33, 127))]
    save(tmp_path, sentencepiece(models.Unigram(pieces, 0)), stock("mistral"))
    encoder = Encoder(tmp_path, template=None, template_args={}, max_len=999)
    assert "can't keep as text" in one(encoder, chat("a</s>b", "c")).reason


def test_rows_with_tools_use_the_models_tool_template(tmp_path):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": stock("qwen2_5")}]
    save(
        tmp_path,
        Tokenizer.from_file(str(save_tokenizer(tmp_path, stock("qwen2_5")) / "tokenizer.json")),
        named,
    )
    encoder = Encoder(tmp_path, template=None, template_args={}, max_len=9999)
    assert "Qwen" not in whole(encoder, one(encoder, chat("q", "a")))
    assert "Matterhorn" in supervised(encoder, one(encoder, chat("q", calling(), tools=TOOLS)))[0]


def test_a_document_is_supervised_whole_and_one_already_rendered_is_refused(encoders):
    encoder = encoders("smollm2")
    example = one(encoder, {"text": "Rain </s> falls."})
    assert (supervised(encoder, example), len(controls(encoder, example))) == (["Rain </s> falls.</s>"], 2)
    assert "already rendered" in one(encoder, {"text": "<|im_start|>user\nHi"}).reason


def test_a_row_whose_answer_begins_beyond_max_len_keeps_the_window_around_it(tmp_path):
    encoder = encoder_for(tmp_path, CHATML, max_len=24)
    row = one(encoder, chat("q" * 30, "abc"))
    assert supervised(encoder, row) == supervised(encoder, row.full) == ["abc<|im_end|>"]
    assert (row.mask.argmax(), row.tokens[0]) == (12, row.full.tokens[0])


def test_truncation_is_counted_and_a_row_left_without_an_answer_is_listed(tmp_path, monkeypatch):
    monkeypatch.setattr("lessjob.data.encode.MAX_ROW_TOKENS", 40)
    encoder = encoder_for(tmp_path, CHATML, max_len=24)
    cut, emptied = (
        one(encoder, chat("q", "abcdefghij")),
        one(encoder, chat("q" * 30, "a", subtask="s", id="x")),
    )
    assert (len(cut.tokens), cut.cut_tokens, supervised(encoder, cut)) == (24, 8, ["abcd"])
    assert emptied == BadRow("row.jsonl:1", emptied.reason, "x", "s", truncated=True)


def test_a_model_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ModelError, match="tokenizer"):
        Encoder(tmp_path, template=None, template_args={}, max_len=9)


def test_a_multimodal_models_template_file_is_used_or_named_as_broken(tmp_path):
    (save_tokenizer(tmp_path, None) / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    encoder = Encoder(tmp_path, template=None, template_args={}, max_len=999)
    assert supervised(encoder, one(encoder, chat("q", "a"))) == ["a<|im_end|>"]
    (tmp_path / "chat_template.json").write_text("{cut")
    with pytest.raises(ModelError, match=r"chat_template\.json is not valid JSON"):
        Encoder(tmp_path, template=None, template_args={}, max_len=999)


def test_encoding_needs_no_torch(tmp_path):
    script = f"""
import sys
sys.modules["torch"] = None
from pathlib import Path
from tests.data.support import CHATML, chat, encoder_for, one, supervised
encoder = encoder_for(Path({str(tmp_path)!r}), CHATML)
print(supervised(encoder, one(encoder, chat("q", "a"))))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout == "['a<|im_end|>']\n", done.stderr


@pytest.mark.parametrize("word", ["東京", "otter ", "<|im_end|>"])
def test_a_huge_answer_has_its_first_tokens_and_the_rest_is_never_tokenised(word, tmp_path, monkeypatch):
    monkeypatch.setattr("lessjob.data.encode.MAX_ROW_TOKENS", 1000)
    encoder = encoder_for(tmp_path, CHATML, max_len=64)
    short, huge = (one(encoder, chat("Hi", word * count)) for count in (100, 200_000))
    assert (huge.tokens.tolist(), huge.mask.tolist()) == (short.tokens.tolist(), short.mask.tolist())
    assert 0 < huge.cut_tokens < 50_000
    assert one(encoder, chat(word * 200_000, "Ho")).truncated
