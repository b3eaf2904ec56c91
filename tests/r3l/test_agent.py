import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from r3l.toy import make_model, make_tokenizer

from reflectrl.models.chat import Request
from reflectrl.models.inference import Engine
from reflectrl.r3l.agent import Agent, Turn, can_share_prefixes, draw, pack
from reflectrl.r3l.settings import TrainSettings
from reflectrl.r3l.weights import Weights

pytestmark = pytest.mark.usefixtures("one_thread")
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},  # absolute positions
    "gemma2": {"sliding_window": 4, "final_logit_softcapping": 0.5},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
}
COMMON = tuple(range(60, 120))
CONTEXTS = [(*COMMON, 1), (*COMMON, 1), (*COMMON, 2, 3, 4, 5, 6), (*COMMON, 7, 8)]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def agent(request):
    changes = ARCHITECTURES[request.param] | {"num_hidden_layers": 2, "initializer_range": 0.3}
    return Agent(make_model(request.param, **changes), make_tokenizer(), 2048)


@pytest.fixture(scope="module")
def llama():
    return Agent(make_model(initializer_range=0.3), make_tokenizer(), 2048)


def plain_log_probs(model, turn, temperature=1.0):
    logits = model(torch.tensor([turn.context + turn.reply])).logits[0, len(turn.context) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(turn.reply)), turn.reply]


@pytest.mark.slow
@pytest.mark.parametrize("contexts", [CONTEXTS, [(1,), (2, 3, 4, 5, 6, 7), (256, 8), (9, 9)]])
def test_log_probs_and_gradients_agree_alone_and_in_a_padded_batch(agent, contexts):
    replies = (10, 11, 256), (256,), (12, 13, 14, 15), (16, 256)  # 256 ends a reply, and is the pad id too
    turns = [Turn(context, reply) for context, reply in zip(contexts, replies, strict=True)]
    batched = torch.cat(agent.log_probs([[turn] for turn in turns], 0.7))
    alone = torch.cat([plain_log_probs(agent.model, turn, 0.7) for turn in turns])
    torch.testing.assert_close(batched, alone, atol=1e-4, rtol=1e-4)
    weight = agent.model.get_input_embeddings().weight
    gradients = [torch.autograd.grad(log_probs.sum(), weight)[0] for log_probs in (batched, alone)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_reply_does_not_depend_on_its_batch(agent, monkeypatch):
    monkeypatch.setattr(agent, "stop_ids", list(range(0, 257, 4)))  # so that rows finish at different times
    seeds = list("abcd")
    batched = agent.sample(CONTEXTS, seeds, 1.0, 8)
    assert batched == [
        agent.sample([context], [seed], 1.0, 8)[0] for context, seed in zip(CONTEXTS, seeds, strict=True)
    ]
    assert len(set(map(len, batched))) > 1 and batched[0] != batched[1]


@pytest.mark.slow
def test_greedy_replies_are_those_of_transformers(agent):
    expected = agent.model.generate(torch.tensor([CONTEXTS[3]]), max_new_tokens=5, do_sample=False)
    assert agent.sample(CONTEXTS, list("abcd"), 0, 5)[3] == tuple(expected[0, len(CONTEXTS[3]) :].tolist())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_replies_are_the_same_with_a_history_however_the_contexts_change(llama, seed):
    rng, history, contexts = random.Random(seed), llama.history(), CONTEXTS
    for _ in range(12):
        seeds = [str(rng.random()) for _ in contexts]
        assert llama.sample(contexts, seeds, 1.0, 3, history=history) == llama.sample(contexts, seeds, 1.0, 3)
        # Episodes end and branch, and some templates rewrite the turn before.
        kept = [row[: rng.choice([None, None, -3, 0])] for row in rng.choices(contexts, k=rng.randint(1, 5))]
        contexts = [(*row, *rng.choices(range(4), k=rng.choice([0, 1, 40]))) or (1,) for row in kept]


def test_with_a_history_a_turn_reads_only_what_is_new(llama):
    read, history = [], llama.history()
    with llama.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: read.append(ids[0].numel())):
        for turn in range(10):
            llama.sample([COMMON + (1, 2) * turn, COMMON + (3, 4) * turn], "ab", 1.0, 1, history=history)
    assert read == [len(COMMON)] + [4] * 9


def test_shared_prompts_are_read_once_and_logits_exist_only_for_replies(llama):
    read, scored = [], []
    with (
        llama.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: read.append(ids[0].numel())),
        llama.model.lm_head.register_forward_hook(lambda _, hidden, logits: scored.append(logits.shape[1])),
    ):
        llama.log_probs([[Turn(context, (10, 11))] for context in CONTEXTS], 1.0)
    assert can_share_prefixes(llama.model) and sum(read) < 2 * len(COMMON) and sum(scored) == 2 * len(CONTEXTS)


@pytest.mark.parametrize(
    ("pivot", "mask"),
    [(0, [1, 1, 0, 0, 1, 1, 1, 0, 1, 1]), (1, [0, 0, 0, 0, 1, 1, 1, 0, 1, 1]), (2, [0, 0, 0, 0, 0, 0, 0, 0, 1, 1])],
)
def test_the_pivotal_mask(pivot, mask):
    tokens = tuple(range(11))  # one token of prompt, then the ten that the mask covers
    turns = [Turn(tokens[:start], tokens[start:end]) for start, end in ((1, 3), (5, 8), (9, 11))]
    [(row, marked)] = pack(turns[pivot:])
    assert row == tokens and [int(position in marked) for position in range(1, 11)] == mask


def test_a_template_that_rewrites_earlier_turns_is_trained_as_it_sampled():
    forgetful = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}>{% endfor %}"
    agent = Agent(make_model(initializer_range=0.3), make_tokenizer(forgetful), 2048)
    conversations = ("", "q"), ("", "q", "hm</think>a", "r")
    turns = [Turn(agent.encode(each), agent.encode_reply("hm</think>a")) for each in conversations]
    assert len(pack(turns)) == 2
    expected = torch.cat([plain_log_probs(agent.model, turn) for turn in turns])
    torch.testing.assert_close(agent.log_probs([turns], 1.0)[0], expected, atol=1e-4, rtol=1e-4)


def test_rules_join_the_first_message_where_there_is_no_system_role():
    strict = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' else m.content }}{% endfor %}"
    agent = Agent(make_model(), make_tokenizer(strict), 2048)
    assert agent.decode(agent.encode(("rules", "problem"))) == "rules\n\nproblem"


def test_a_constrained_reply_is_scored_under_its_constraint(llama):
    grammar = 'start: "ab" | "ac" | "d"'
    turns = [Turn((1, 2), llama.encode_reply(text), grammar) for text in ("ab", "ac", "d")]
    assert sum(each.sum().exp().item() for each in llama.log_probs([[turn] for turn in turns], 1.0)) == approx(1)
    sampled = llama.sample([(1, 2)] * 20, list(map(str, range(20))), 1.0, 5, [grammar] * 20)
    assert set(sampled) <= {turn.reply for turn in turns}


def test_draws_follow_the_distribution_and_never_take_a_forbidden_token():
    logits = torch.tensor([0.0, 0.2, 0.0, 0.8, 0.0]).log().expand(1000, -1)
    counts = Counter(draw(logits, 1.0, [number / 1000 for number in range(1000)]))
    assert counts.keys() == {1, 3} and counts[1] == approx(200, abs=1)


def test_a_model_that_thinks_by_default_is_trained_as_it_is_served():
    qwen3 = (
        "{{ messages[0].content }}{% if enable_thinking is defined and enable_thinking is false %}</think>{% endif %}"
    )
    model, tokenizer = make_model(), make_tokenizer(qwen3)
    trained = Agent(model, tokenizer, 2048).encode(("", "Go."))
    served, _ = Engine("tiny", model, tokenizer).encode(Request([{"role": "user", "content": "Go."}]))
    assert tokenizer.decode(trained) == tokenizer.decode(served) == "Go.</think>"


@pytest.mark.slow
@pytest.mark.parametrize(("is_native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_gpu_that_only_emulates_bfloat16_trains_in_float32(tiny, monkeypatch, is_native, dtype):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: is_native or including_emulation
    )
    team = SimpleNamespace(device=torch.device("cuda"), size=1, place=lambda *_: None)
    settings = TrainSettings.parse(task="countdown", model=str(tiny), lora_rank=2)
    assert Weights(settings.model, settings, team).agent.model.dtype == dtype
