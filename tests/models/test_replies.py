import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectrl.models.chat import BadReply, VectorFormat
from reflectrl.models.replies import read_json, read_program, read_vector, strip_thoughts

PAIR = VectorFormat(2)
vectors = st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=12)
wrappers = st.sampled_from(["{}", "```json\n{}\n```", "Here is my {{best}} idea:\r\n{}\r\nGood luck.", "\ufeff{}"])


@given(vectors, st.text(), wrappers, st.sampled_from([None, 2]))
def test_json_is_read_back_exactly(params, reason, wrapper, indent):
    text = wrapper.format(json.dumps({"reason": reason, "params": params}, indent=indent))
    assert read_vector(text, VectorFormat(len(params))) == (params, reason.strip())


@given(vectors, wrappers, st.sampled_from([", ", "; ", "\n", " "]), st.sampled_from([": ", " = ", ":"]))
def test_the_papers_form_is_read_back_exactly(params, wrapper, separator, sign):
    text = wrapper.format(separator.join(f"params[{index}]{sign}{value}" for index, value in enumerate(params)))
    assert read_vector(text, VectorFormat(len(params)))[0] == params


@given(st.lists(st.sampled_from(['{"params":', "params[0]:", "params[1]=", "[", "]", "}", ",", "1", "-", "e9", '"'])))
def test_any_text_gives_a_vector_or_a_bad_reply(pieces):
    with suppress(BadReply):
        assert len(read_vector("".join(pieces), PAIR)[0]) == 2


@pytest.mark.parametrize(
    "text",
    [
        '{"Params": ["0.5", -20]}',
        '{"params": [[0.5], [-20]]}',
        '{"answer": {"params": [0.5, -20]}}',
        "{'params': [+.5, -2e1,], 'reason': 'x'}",
        '{"params": [0.5, -20], "reason": "it said "no" twice"}',
        '{"params": [1, 1]} is a draft. Final: {"params": [0.5, -20], "reason": "params[0]: 3, params[1]: 3"}',
        "**params[0]**: 0.5, **params[1]**: \N{MINUS SIGN}20.",
        "params[1]: -20, params[0]: 5E-1",
        "params[0]: 0.5, params[1]: -20\nI moved from params[0]: 3 and params[0]: 4.",
        "It had params[1]: 7.\nparams[0]: 0.5\nparams[1]: -20",
    ],
)
def test_forms_that_models_really_write(text):
    assert read_vector(text, PAIR)[0] == [0.5, -20]


def test_the_papers_explanation_is_the_reason():
    assert read_vector("params[0]: 1, params[1]: 2\nLean harder.", PAIR)[1] == "Lean harder."


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"params": [1]}', "has 1 numbers.*exactly 2"),
        ("params[0]: 1, params[1]: 2, params[2]: 3", "has 3 numbers"),
        ("params[1]: 1, params[2]: 2", r"params\[0\] to params\[1\]"),
        ('{"params": [1, NaN]}', r"params\[1\] is not a finite"),
        ('{"params": [1e999, 1]}', "not a finite"),
        (f'{{"params": [{"9" * 5000}, 1]}}', "not a finite"),
        ('{"params": [true, null]}', "not a finite"),
        ("params[0]: 1, params[1]: -inf", "not a finite"),
        ('{"params": [1, 2', "no parameters"),
        ('{"a":' * 100_000, "no parameters"),
    ],
    ids=range(10),
)
def test_a_bad_vector_says_what_to_fix(text, complaint):
    with pytest.raises(BadReply, match=complaint):
        read_vector(text, PAIR)


def test_a_table_takes_only_its_choices():
    form = VectorFormat(2, choices=[-1, 0, 1])
    assert read_vector('{"params": [-1.0, 1]}', form)[0] == [-1, 1]
    with pytest.raises(BadReply, match="one of: -1, 0, 1"):
        read_vector('{"params": [0, 0.5]}', form)


def test_read_json_takes_the_last_whole_object():
    assert read_json('{"a": 1} or rather {"a": {"b": "two\nlines"}} {"c":') == {"a": {"b": "two\nlines"}}
    with pytest.raises(BadReply):
        read_json("[1, 2]")


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>draft</think>\nanswer", "answer"),
        ("draft</think>answer", "answer"),
        ("<think>draft", ""),
        ("<|channel|>analysis<|message|>draft<|end|><|channel|>final<|message|>answer", "answer"),
        ("I think so", "I think so"),
    ],
)
def test_thoughts_are_never_the_answer(text, answer):
    assert strip_thoughts(text) == answer


PROGRAM = "KP = 2.0\n\n\ndef act(obs, memory):\n    return KP * obs[0]  # as in ```act```, above\n"
INDENTED = "".join(f"   {line}" for line in PROGRAM.splitlines(keepends=True))


@pytest.mark.parametrize(
    "text",
    [
        f"More gain.\n\n```python\n{PROGRAM}```",
        f"```Python3 \n{PROGRAM}```\nMore gain.".replace("\n", "\r\n"),
        f"More\n```\n{PROGRAM}```\ngain.",
        f'More gain. ````py title="act.py"\n{PROGRAM}````',
        f"~~~python\n{PROGRAM}~~~\nMore gain.",
        f"More gain.\n   ```python\n{INDENTED}   ```",
        f"More gain.\n```python\n{PROGRAM}",
        f"```python\n{PROGRAM.rstrip()}```\nMore gain.",
        f"```python\ndef act(obs, memory):\n    return 0\n```\nMore\n```python\n{PROGRAM}```\ngain.\n```\nact(x)\n```",
        f"More gain.\n```python\n{PROGRAM}```".replace("    ", "\N{NO-BREAK SPACE}" * 4),
    ],
    ids=range(10),
)
def test_a_program_is_read_as_large_models_write_it(text):
    assert read_program(text) == (PROGRAM, "More gain.")


OLD = "KP = 0.0123\n\n\ndef act(obs, memory):\n    error = obs[1] - obs[0]\n    return KP * error\n"
CONSTANTS = "KP = 0.6  # in [0, 1]\nKI = 0.1"
HELPER = "def integrate(memory, error):\n    memory[0] = memory.get(0, 0.0) + KI * error\n    return memory[0]"
ACT = "def act(obs, memory):\n    return KP * obs[0] + integrate(memory, obs[0])"
NEW = "\n\n\n".join([CONSTANTS, HELPER, ACT]) + "\n"
ASIDES = [
    OLD,
    OLD.replace("\n\n\n", "  # too low\n").replace(" * ", "*"),
    OLD.replace("0.0123", "0.01"),
    OLD.partition("\n")[0],
    OLD.partition("\n")[2],
    "def act(obs, memory):\n    ...\n    return KP * error",
    "obs = [1.0, 2.0]\nprint(act(obs, {}))",
    "u = Kp e + Ki ∫ e dt",
]


def fenced(*blocks):
    return "".join(f"Text.\n```python\n{block}\n```\n" for block in blocks)


@pytest.mark.parametrize("parts", [[NEW], [CONSTANTS, HELPER, ACT], [CONSTANTS, f"{HELPER}\n\n\n{ACT}"]], ids=len)
@pytest.mark.parametrize("aside", ASIDES, ids=range(len(ASIDES)))
def test_the_new_program_is_read_wherever_the_old_one_is_quoted(parts, aside):
    for place in range(len(parts) + 1):
        assert read_program(fenced(*parts[:place], aside, *parts[place:]), known=[OLD])[0] == NEW


@given(st.permutations([CONSTANTS, HELPER, ACT, OLD]))
def test_the_parts_of_a_program_may_come_in_any_order(blocks):
    source = read_program(fenced(*blocks), known=[OLD])[0]
    assert sorted(source.split()) == sorted(NEW.split())


@pytest.mark.parametrize("new", [OLD.replace("0.0123", "0.5"), NEW.replace("):", ")"), OLD], ids=range(3))
def test_other_constants_or_a_broken_program_beat_a_quotation(new):
    assert read_program(fenced(new, OLD), known=[OLD])[0] == new


def test_a_program_may_come_bare_but_must_define_its_function():
    assert read_program("def reward(obs):\n    return 1", "reward") == ("def reward(obs):\n    return 1\n", "")
    with pytest.raises(BadReply, match="def act"):
        read_program("Change `def act` so:\n```python\nKP = 3.0\ndef action(): ...\n```")


@given(st.lists(st.sampled_from(["```", "~~~", "python", "\n", " ", "def act():", "x"])))
def test_any_text_gives_a_program_or_a_bad_reply(pieces):
    with suppress(BadReply):
        assert "def act" in read_program("".join(pieces))[0]
