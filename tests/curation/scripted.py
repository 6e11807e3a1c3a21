"""A scripted model that knows one subject: whether lot V-20 was kept cold.

Its drafts are a function of the prompt. As a verifier it really reads the text that it is given, so a bad
draft is caught as it would be by a correct model. It uses the standard library only.
"""

import hashlib
import json
import random
import re

POLICY = "A lot ships if its seal is intact and it was never stored above 8 °C; any other lot is held."
SEAL = "Ines checked the seal of lot V-20 at the dock and found it intact."
STORED = "Lot V-20 was stored in cabinet {} for the whole of 3 May and nowhere else at any time."
PEAKED = "On 3 May the temperature throughout cabinet {} peaked at {} °C."
FLAGGED = "QA flagged V-20 for storage at 11 °C."
NEVER = "Lot V-20 was never stored above 6 °C."
QUESTION = "May lot V-20 ship?"
CRITERIA = {
    "boolean": {"true": "The lot ships.", "false": "The lot is held."},
    "choice": {"hold": "Hold the lot.", "ship": "Ship the lot.", "sort": "Sort the lot by hand."},
    "score": ["Held.", "Cleared to ship.", "Cleared to ship first."],
}


def _random(value):
    return random.Random(hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest())


def _filler(seed):
    """Enough words of its own that no two cases are near each other."""
    generator = _random(seed)
    return (
        "Also on the dock were pallets " + " ".join(f"P{generator.randrange(10**6)}" for _ in range(14)) + "."
    )


def as_kind(kind, sentences):
    """A context made of these sentences, and the path of each."""
    if kind == "string":
        return " ".join(sentences), [[] for _ in sentences]
    positions = [str(n) for n in range(len(sentences))]
    if kind == "object":
        return {"notes": sentences}, [["notes", n] for n in positions]
    return [{"speaker": "Clerk", "text": text} for text in sentences], [[n, "text"] for n in positions]


def source(name, domain="science", family=None, split="train", type="boolean", kind="string"):
    instructions = QUESTION if name == "lab-017" else f"{QUESTION} Decide for order {name}."
    question = {"type": type, "instructions": instructions, "criteria": CRITERIA[type]}
    state, _ = as_kind(kind, [POLICY, _filler(name)])
    return {
        "id": name,
        "domain": domain,
        "family": family or f"{domain}-{split}",
        "split": split,
        "input": {"state": state, "questions": {"decision": question}},
        "reference": {"target": "the source's own answer", "reason": "the source's own reason"},
    }


def _leaves(value, path=()):
    if isinstance(value, str):
        yield list(path), value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, str(key)))


def _text(value):
    return "\n".join(text for _, text in _leaves(value))


def _states(**states):
    return [{"atom_id": atom, "state": state} for atom, state in states.items()]


def subtopics(payload):
    return {"subtopics": [f"cold storage at site {n}" for n in range(payload["count"])]}


def source_draft(payload):
    count = payload["option_count"]
    keys = {"boolean": ["true", "false"], "score": "01234", "choice": ["hold", "ship", "sort", "test"]}
    return {
        "state_json": json.dumps(as_kind(payload["kind"], [POLICY, _filler(payload)])[0]),
        "instructions": f"{QUESTION} Decide for order {_random(payload).randrange(10**6)}.",
        "options": [
            {"key": k, "description": f"Outcome {k}."} for k in keys[payload["question_type"]][:count]
        ],
        "reason": "The policy says so.",
    }


def plan(payload):
    task = payload["input"]
    criteria = task["questions"]["decision"]["criteria"]
    held, ships = ("0", "1") if isinstance(criteria, list) else sorted(criteria)[:2]
    return {
        "atoms": [
            {"id": "seal", "statement": "The seal of lot V-20 is intact."},
            {"id": "warm", "statement": "Lot V-20 was at some time stored above 8 °C."},
        ],
        "focus_atom": "warm",
        "policy_evidence": [
            {"path": p, "text": POLICY} for p, text in _leaves(task["state"]) if POLICY in text
        ],
        "rules": [
            {
                "when": _states(warm="supported"),
                "target": held,
                "justification": "Any warm storage holds it.",
            },
            {
                "when": _states(seal="supported", warm="refuted"),
                "target": ships,
                "justification": "Both hold.",
            },
        ],
        "base_states": _states(seal="supported", warm="supported"),
        "counter_states": _states(seal="supported", warm="refuted"),
    }


def plan_audit(payload):
    checks = [
        {"rule_index": n, "reason": "It follows.", "sound": True}
        for n in range(len(payload["plan"]["rules"]))
    ]
    flags = ("atoms_are_atomic", "policy_complete", "focus_is_factual", "assignments_are_realizable")
    return {"explanation": "The table is the policy.", "rule_checks": checks, **dict.fromkeys(flags, True)}


def sentence_pair(payload):
    first = payload["question"]["instructions"] == QUESTION and payload["variation"]["seed"] == 997
    cabinet = "C4" if first else f"C{_random(payload).randrange(5, 10**6)}"
    left = STORED.format(cabinet)
    right, negative = PEAKED.format(cabinet, 11), PEAKED.format(cabinet, 6)
    return {"left": left, "right": right, "negative_left": left, "negative_right": negative}


def context_draft(payload, *extra):
    left, right = payload["sentences"]["left"], payload["sentences"]["right"]
    filler = [] if "C4 " in left else [_filler(left)]
    policy = [span["text"] for span in payload["plan"]["policy_evidence"]]
    sentences = [*policy, left, SEAL, right, *filler, *extra]
    context, paths = as_kind(payload["kind"], sentences)
    evidence = [{"path": paths[sentences.index(text)], "text": text} for text in (left, right)]
    return {"base_state_json": json.dumps(context), "focus_evidence": evidence}


def _read_warm(text):
    """Whether the lot was stored above 8 °C, and the words that show it."""
    findings = {}
    stored = re.search(STORED.format(r"(\w+)"), text)
    if stored and (peaked := re.search(PEAKED.format(stored[1], r"(\d+)"), text)):
        findings["supported" if int(peaked[1]) > 8 else "refuted"] = [stored[0], peaked[0]]
    findings |= {
        state: [words] for state, words in (("supported", FLAGGED), ("refuted", NEVER)) if words in text
    }
    if len(findings) > 1:
        return "inconsistent", []
    return next(iter(findings.items()), ("unknown", []))


def context_audit(payload):
    flags = ("policy_preserved", "question_bindings_preserved", "evidence_is_two_factual_sentences")
    coherent = _read_warm(_text(payload["counterfactual_context"]))[0] != "inconsistent"
    return {
        "explanation": "Both contexts were read.",
        **dict.fromkeys(flags, True),
        "counterfactual_is_coherent": coherent,
        "no_answer_leakage": True,
    }


def fact_check(payload):
    text = _text(payload["text"])
    found = {"warm": _read_warm(text), "seal": ("supported", [SEAL]) if SEAL in text else ("unknown", [])}
    return {
        "judgments": [
            {"atom_id": atom["id"], "quotes": quotes, "reason": "As the text reads.", "state": state}
            for atom in payload["atoms"]
            for state, quotes in [found[atom["id"]]]
        ]
    }


ANSWERS = {
    "subtopics": subtopics,
    "state_json": source_draft,
    "atoms": plan,
    "rule_checks": plan_audit,
    "left": sentence_pair,
    "base_state_json": context_draft,
    "policy_preserved": context_audit,
    "judgments": fact_check,
}


def task_of(schema):
    """The function that answers a request with this schema."""
    return next(answer for key, answer in ANSWERS.items() if key in schema["properties"])


def sometimes_flawed(payload, rate):
    """A sentence pair that, at this rate, changes a whole sentence."""
    pair = sentence_pair(payload)
    return {**pair, "negative_right": NEVER} if _random([payload, "flaw"]).random() < rate else pair
