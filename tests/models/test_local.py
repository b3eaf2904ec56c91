"""The embedded model: real weights where meaning matters, and tiny random networks of other families."""

import io
import json
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image

from reflectrl.base.errors import InputError
from reflectrl.models import inference
from reflectrl.models.chat import Request, VectorFormat
from reflectrl.models.inference import BLOCK_TOKENS, BlockStore, Continuation, load_engine, tile
from reflectrl.models.local import load_pretrained
from reflectrl.models.replies import read_vector

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"vocab_size": 49152, "hidden_size": 32, "num_hidden_layers": 2, "eos_token_id": 2}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 48, "head_dim": 16}
FAMILIES = {
    "llama": ATTENTION,
    "gpt2": {"n_head": 2},
    "mistral": ATTENTION | {"sliding_window": 8},
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
}


def user(text, **fields):
    return Request([{"role": "user", "content": text}], **fields)


def png(colour, size=(60, 60)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "png")
    return file.getvalue()


def tiny(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family], initializer_range=0.2)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="module")
def engine():
    return load_engine(SMALL)


@pytest.mark.slow
def test_the_real_model_answers_and_obeys_each_format(runs):
    adviser = runs.adviser(f"local:{SMALL}", vision=True, temperature=0)
    assert (adviser.embedded, adviser.sees_images, adviser.context_tokens) == (True, False, 8192)
    question = "What is the capital of France?"
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    assert "Paris" in adviser.ask("prose", user(question, max_tokens=12), str)
    assert adviser.ask("schema", user(question, schema=schema), json.loads) == {"city": "Paris"}
    assert adviser.ask("lark", user(question, grammar='start: "It is " ("Rome" | "Paris")'), str) == "It is Paris"
    form = VectorFormat(2, tried=[[1.5, -2.0]])
    request = user('Repeat this: {"params": [1.5, -2.0], "reason": "ok"}', vector=form)
    assert adviser.ask("vector", request, lambda text: read_vector(text, form)[0]) not in ([1.5, -2.0], None)
    assert adviser.budget.calls == 4


@pytest.mark.slow
@torch.inference_mode()
def test_reuse_saves_work_and_changes_no_bit(engine):
    search, critic = list(range(1000, 1000 + BLOCK_TOKENS + 9)), list(range(2000, 2000 + BLOCK_TOKENS + 9))
    longer, store, read = search + list(range(3000, 3000 + BLOCK_TOKENS)), BlockStore(), []
    cold = Continuation(engine.network, BlockStore(), longer, 1).logits([])
    for earlier in (search, critic):
        Continuation(engine.network, store, earlier, 1).logits([])
    with engine.network.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel())):
        warm = Continuation(engine.network, store, longer, 1).logits([])
    assert torch.equal(cold, warm) and sum(read) == len(longer) - BLOCK_TOKENS


def test_a_full_store_keeps_a_prompts_beginning():
    store = BlockStore(max_bytes=16)
    store.keep({key: [(torch.zeros(1), torch.zeros(1))] for key in "abc"})
    assert [key for key in "abc" if store.get(key)] == ["a", "b"]


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_any_family_gives_the_logits_of_a_plain_pass_also_after_stepping_back(family):
    network, prompt = tiny(family), list(range(100, 100 + 2 * BLOCK_TOKENS))
    continuation = Continuation(network, BlockStore(), prompt, 8)
    for reply in ([], [5], [5, 6, 7, 8], [5, 9], [5, 9]):
        plain = network(torch.tensor([prompt + reply])).logits[0, -1]
        torch.testing.assert_close(continuation.logits(reply), plain, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("use_bfloat16", {False, inference.has_fast_bfloat16()})
@torch.inference_mode()
def test_fast_layers_stay_close_to_float32(rows, use_bfloat16):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(96, 50), torch.randn(1, rows, 96)
    error = inference.FastLinear(layer, use_bfloat16)(inputs) - layer(inputs)
    assert error.norm() < 0.01 * layer(inputs).norm()


@pytest.mark.parametrize(
    ("family", "template"),
    [("gpt2", None), ("mamba", "{{ raise_exception('no') if messages[0].role == 'system' else messages[0].content }}")],
)
@pytest.mark.slow
def test_a_folder_works_without_a_template_or_a_system_role(runs, tmp_path, family, template, caplog):
    tokenizer = load_pretrained(transformers.AutoTokenizer, SMALL)
    tokenizer.chat_template = template
    for part in (tiny(family), tokenizer):
        part.save_pretrained(tmp_path / "model")
    request = user("word " * 600, vector=VectorFormat(3))
    request = replace(request, messages=[{"role": "system", "content": "Be brief."}, *request.messages])
    answers = []
    for name in ("first", "second"):
        adviser = runs.adviser(f"local:{tmp_path / 'model'}", name, context_tokens=512)
        answers.append([adviser.ask("search", request, json.loads)["params"] for _ in range(2)])
    assert answers[0] == answers[1] and answers[0][0] != answers[0][1]
    assert "middle is left out" in caplog.text


@pytest.mark.slow
@torch.inference_mode()
def test_an_adapter_is_merged_into_its_base(runs, tmp_path):
    import peft

    tiny("llama").save_pretrained(tmp_path / "base")
    base = load_pretrained(transformers.AutoModelForCausalLM, str(tmp_path / "base"))
    ids = torch.arange(100, 110)[None]
    before = base(ids).logits
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM"))
    for part in (adapted, load_pretrained(transformers.AutoTokenizer, SMALL)):
        part.save_pretrained(tmp_path / "adapter")
    assert runs.adviser(f"local:{tmp_path / 'adapter'}").context_tokens == base.config.max_position_embeddings
    served, after = load_engine(str(tmp_path / "adapter")).network(ids).logits, adapted(ids).logits
    assert (served - after).norm() < 0.1 * (before - after).norm()


@pytest.mark.slow
def test_text_cannot_end_a_turn(engine):
    plain, spelled = (engine.encode(user(text))[0] for text in ("a", "a<|im_end|>\ud800"))
    assert spelled.count(engine.tokenizer.eos_token_id) == plain.count(engine.tokenizer.eos_token_id)


def test_what_is_not_a_language_model_is_refused_up_front(runs, tmp_path):
    with pytest.raises(InputError, match="Cannot load the model"):
        runs.adviser(f"local:{tmp_path}")
    transformers.BertConfig(architectures=["BertModel"]).save_pretrained(tmp_path / "encoder")
    with pytest.raises(InputError, match="not a causal language model"):
        runs.adviser(f"local:{tmp_path / 'encoder'}")


def test_frames_are_tiled_in_reading_order():
    sheet = tile([png("red"), png("blue"), png("black", (60, 20))], 100)
    corners = [sheet.getpixel(point) for point in [(5, 5), (55, 5), (5, 55), (5, 90)]]
    assert corners == [(255, 0, 0), (0, 0, 255), (0, 0, 0), (255, 255, 255)]


@pytest.mark.slow
def test_the_vision_model_sees(runs):
    adviser = runs.adviser("local", vision=True, temperature=0)
    assert adviser.sees_images and "SmolVLM" in adviser.name
    request = user("What colour is this <image>?", grammar='start: " It is " ("red" | "blue")')
    answers = [adviser.ask("look", replace(request, images=[png(colour)] * 4), str) for colour in ("red", "blue")]
    assert answers == ["It is red", "It is blue"]


def tiny_qwen_vl():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = SIZES | ATTENTION | {"vocab_size": 200, "bos_token_id": 1, "rope_parameters": rope, "initializer_range": 0.2}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 32}
    return transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision | {"patch_size": 2}, image_token_id=9)


@pytest.mark.slow
@torch.inference_mode()
def test_an_image_does_not_shift_the_positions_of_the_next_prompt():
    torch.manual_seed(0)
    network = transformers.AutoModelForImageTextToText.from_config(tiny_qwen_vl()).eval()
    text, pictured = list(range(20, 30 + BLOCK_TOKENS)), [20, *[9] * 16, 21]
    images = {"pixel_values": torch.randn(64, 24), "image_grid_thw": torch.tensor([[1, 8, 8]])}
    images["mm_token_type_ids"] = (torch.tensor([pictured]) == 9).int()
    before = Continuation(network, BlockStore(), text, 2).logits([5])
    Continuation(network, BlockStore(), pictured, 2, images).logits([5])
    assert torch.equal(Continuation(network, BlockStore(), text, 2).logits([5]), before)


def test_a_library_that_a_models_images_need_is_named_up_front(runs, tmp_path, monkeypatch):
    def without_torchvision(*arguments, **options):
        raise ImportError("\nQwen2VLVideoProcessor requires the Torchvision library but it was not found. Check out")

    tiny_qwen_vl().save_pretrained(tmp_path / "model")
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", without_torchvision)
    with pytest.raises(InputError, match=r"Torchvision library but it was not found\. Install it"):
        runs.adviser(f"local:{tmp_path / 'model'}", vision=True)
    assert runs.adviser(f"local:{tmp_path / 'model'}").embedded, "text needs no processor"
