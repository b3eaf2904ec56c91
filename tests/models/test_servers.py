import base64
import json
import time
from email.utils import formatdate
from pathlib import Path

import pytest
from mock_server import Drop, Hang, MockServer, Raw, Status, Text, events, vector_reply

from reflectrl.base.errors import RunError
from reflectrl.models.chat import Request, VectorFormat
from reflectrl.models.replies import read_vector
from reflectrl.models.vendors import default_address

FORM = VectorFormat(2)
GOOD = vector_reply([1, 2])
TOO_LARGE = "Request too large for model `m` on tokens per minute (TPM): Limit 8000, Requested {}, please reduce it."
OVERFULL = (
    "This model's maximum context length is 8000 tokens. However, you requested {} output tokens and your prompt "
    "contains at least 900 input tokens."
)
both = pytest.mark.parametrize("spec", ["openai:mock", "ollama:mock"])


def ask(adviser, prompt="Go.", **fields):
    request = Request([{"role": "user", "content": prompt}], vector=FORM, **fields)
    return adviser.ask("search", request, lambda text: read_vector(text, FORM)[0])


def schema_of(body):
    return body.get("format") or body.get("response_format", {}).get("json_schema", {}).get("schema")


@both
def test_a_call_sends_the_schema_and_counts_the_servers_tokens(runs, spec):
    with MockServer([Text(GOOD, prompt_tokens=70, completion_tokens=9)]) as server:
        adviser = runs.adviser(spec, base_url=server.url)
        assert ask(adviser) == [1, 2]
    assert schema_of(server.requests[0])["properties"]["params"]["minItems"] == 2
    assert "temperature" not in json.dumps(server.requests)
    assert adviser.budget.summary() == {"model_calls": 1, "prompt_tokens": 70, "completion_tokens": 9, "cost": None}


@both
@pytest.mark.parametrize("fault", [Status(500), Status(503), Status(429)])
def test_a_passing_fault_is_retried_and_costs_no_call(runs, spec, fault, pauses):
    with MockServer([fault, fault, GOOD]) as server:
        assert ask(runs.adviser(spec, base_url=server.url)) == [1, 2]
    assert (len(runs.calls()), pauses) == (1, [0.5, 1.0])


@both
def test_retry_after_is_honoured_unless_it_is_too_long(runs, spec, pauses):
    tomorrow = formatdate(time.time() + 86_400)
    with MockServer([Status(429, retry_after=7), GOOD, Status(429, retry_after=tomorrow)]) as server:
        adviser = runs.adviser(spec, base_url=server.url)
        assert ask(adviser) == [1, 2]
        with pytest.raises(RunError, match="asks for a pause of 86,"):
            ask(adviser)
    assert pauses == [7]


@pytest.mark.parametrize("fault", [Raw("<html>"), Raw('{"error": 1}')])
def test_an_answer_from_something_other_than_the_model_is_retried_and_costs_no_call(runs, fault, pauses):
    with MockServer([fault, fault, GOOD]) as server:
        assert ask(runs.adviser("openai:mock", base_url=server.url)) == [1, 2]
    assert (len(runs.calls()), pauses) == (1, [0.5, 1.0])


@both
@pytest.mark.parametrize("fault", [Drop(), Status(524), Status(504), Hang(), Hang(after_headers=True)])
def test_a_request_that_may_be_billed_counts_with_its_whole_cap(runs, spec, fault):
    with MockServer(then=fault) as server:
        adviser = runs.adviser(spec, base_url=server.url, max_calls=1, reply_tokens=900, timeout=0.1)
        assert ask(adviser) is None
    assert (len(server.requests), adviser.budget.calls, adviser.budget.completion_tokens) == (1, 1, 900)
    assert "gave no whole reply" in adviser.budget.summary()["model_failure"]


def test_three_lost_requests_stop_the_run_and_still_count_when_it_is_resumed_or_replayed(runs):
    with MockServer([Drop(), Drop(), Hang()], then=GOOD) as server:
        with pytest.raises(RunError, match=r"failed 3 times.*--timeout"):
            ask(runs.adviser("openai:mock", base_url=server.url, timeout=0.2))
        resumed = runs.adviser("openai:mock", base_url=server.url)
        replay = ask(resumed) and runs.adviser(f"replay:{runs.root / 'run'}", "again")
        assert ask(replay) == [1, 2]
    assert len(server.requests) == resumed.budget.calls == 4 and replay.budget.summary() == resumed.budget.summary()
    assert all(body["messages"][0]["content"] == "Go." for body in server.requests)


@pytest.mark.parametrize("error", [{"error": {"code": 502, "message": "Provider disconnected"}}, {}])
def test_half_a_reply_with_an_error_inside_its_choice_is_sent_for_again(runs, error):
    broken = {"choices": [{"delta": {"content": vector_reply([9, 9])}, "finish_reason": "error"} | error]}
    usage = {"usage": {"prompt_tokens": 50, "completion_tokens": 300}}
    with MockServer([events(broken | usage), GOOD]) as server:
        adviser = runs.adviser("openai:mock", base_url=server.url, max_calls=1)
        assert ask(adviser) == [1, 2]
    assert (adviser.budget.calls, adviser.budget.completion_tokens) == (1, 310)


def test_a_server_that_refuses_to_stream_is_asked_for_the_whole_reply(runs):
    whole = Raw(json.dumps({"choices": [{"message": {"content": GOOD}}]}))
    with MockServer(then=lambda body: Status(400, "Cannot stream.") if body["stream"] else whole) as server:
        assert ask(runs.adviser("openai:mock", base_url=server.url)) == [1, 2]
    assert len(server.requests) == 2 and "stream_options" not in server.requests[1]


def test_a_stream_that_ignores_the_cap_is_cut_off(runs):
    with MockServer([events(*[{"choices": [{"delta": {"content": " " * 5000}}]}] * 50), GOOD]) as server:
        assert ask(runs.adviser("openai:mock", base_url=server.url, reply_tokens=16)) == [1, 2]
    assert runs.calls()[0]["cut_off"] and len(runs.calls()[0]["text"]) == 15_000


def thinker(needed):
    def answer(body):
        cap = body["max_tokens"]
        return GOOD if cap >= needed else Text("", cut_off=True, completion_tokens=cap)

    return answer


@pytest.mark.parametrize(("context", "first"), [(128_000, 26_040), (None, 16_382)])
def test_a_thinking_model_gets_room_and_more_after_a_cut_off_even_when_resumed(runs, context, first):
    with MockServer(then=thinker(40_000)) as server:
        assert ask(runs.adviser("openai:mock", base_url=server.url, context_tokens=context)) == [1, 2]
        resumed = runs.adviser("openai:mock", base_url=server.url, context_tokens=context)
        assert ask(resumed) == ask(resumed) == [1, 2]
    assert [body["max_tokens"] for body in server.requests] == [first, 51_024, 51_040]  # the second has no schema


def test_a_model_that_is_always_cut_off_stops_the_run_until_the_cap_is_raised(cli):
    def answer(body):
        if body["max_tokens"] <= 500:
            return Text("", cut_off=True, completion_tokens=500)
        params = schema_of(body)["properties"]["params"]
        return vector_reply(params["items"]["enum"][:1] * params["minItems"])

    with MockServer(then=answer) as server:
        search = "search", "Nim", "--method", "props", "--iterations", 2, "--rollouts", 1, "--warmup", 0
        search += "--heldout-episodes", 0, "--model", "openai:mock", "--base-url", server.url, "--reply-tokens", 500
        stopped = cli(*search, "--out", "run")
        assert (stopped.status, len(server.requests)) == (1, 3)
        assert "cut off after 500 tokens. Give a higher --reply-tokens" in stopped.stderr
        assert cli("resume", "run", "--reply-tokens", 30_000, "--json").json["model_calls"] == 4
    assert json.loads(Path("run/run.json").read_text())["settings"]["reply_tokens"] == 30_000


def test_a_run_with_no_usable_reply_keeps_its_result_and_exits_1(cli):
    with MockServer(then="I would rather not.") as server:
        model = "--model", "openai:mock", "--base-url", server.url, "--max-calls", 2
        ended = cli("search", "Nim", "--episodes", 40, "--heldout-episodes", 2, *model, "--out", "run")
    assert ended.status == 1 and "Error: No reply of the model was usable, in 2 tried" in ended.stderr
    assert "The controller earns" in ended.stdout and cli("resume", "run").status == 1


@both
def test_a_dead_server_ends_the_run_and_resuming_repeats_no_call(runs, spec):
    with MockServer([GOOD], then=Status(502)) as server:
        adviser = runs.adviser(spec, base_url=server.url)
        ask(adviser)
        with pytest.raises(RunError, match=f"127.0.0.1:{server.port}.* failed 6 times"):
            ask(adviser)
    with pytest.raises(RunError, match="Start it"):
        ask(adviser)
    with MockServer([vector_reply([3, 4])]) as server:
        adviser = runs.adviser(spec, base_url=server.url)
        assert [ask(adviser), ask(adviser)] == [[1, 2], [3, 4]]
    assert len(server.requests) == 1


@both
@pytest.mark.parametrize("bad", [None, "", f"<think>{GOOD}", Text('{"params": [1, 2], "reason": "  ', cut_off=True)])
def test_an_empty_or_cut_off_reply_costs_a_call_and_is_retried_without_the_schema(runs, spec, bad):
    with MockServer([bad, vector_reply([5, 6]), GOOD]) as server:
        adviser = runs.adviser(spec, base_url=server.url)
        assert [ask(adviser), ask(adviser)] == [[5, 6], [1, 2]]
    assert [bool(schema_of(body)) for body in server.requests] == [True, False, True]
    assert len({body.get("options", body)["seed"] for body in server.requests}) == adviser.budget.calls == 3


@both
def test_a_refused_schema_steps_down_and_is_remembered(runs, spec):
    with MockServer(then=lambda body: Status(400) if schema_of(body) else GOOD) as server:
        adviser = runs.adviser(spec, base_url=server.url)
        assert ask(adviser) == ask(adviser) == [1, 2]
    sent = [json.dumps(schema_of(body)) for body in server.requests]
    assert [("params" in text, "minItems" in text) for text in sent] == [(1, 1), (1, 0), (0, 0), (0, 0)]


def test_refused_parameters_are_renamed_lowered_or_dropped(runs):
    def reasoning_model(body):
        if "max_tokens" in body:
            return Status(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if body["max_completion_tokens"] > 4096:
            return Status(400, "max_completion_tokens is too large: this model supports at most 4096.")
        return Status(400, "Unsupported value: 'temperature'.") if "temperature" in body else GOOD

    with MockServer(then=reasoning_model) as server:
        adviser = runs.adviser("openai:mock", base_url=server.url, temperature=0.3, reasoning_effort="low")
        assert ask(adviser) == [1, 2]
        learning = len(server.requests)
        assert ask(adviser) == [1, 2]
    assert len(server.requests) == learning + 1
    assert schema_of(server.requests[-1]) == FORM.schema()
    assert server.requests[-1]["reasoning_effort"] == "low"


@both
@pytest.mark.parametrize(
    ("refusal", "remedy", "most_requests"),
    [
        (Status(401), "No key was sent.*--api-key-env", 1),
        (Status(400, "API key not valid."), "No key was sent.*--api-key-env", 1),
        (Status(403), "may use this model", 1),
        (Status(404), "ollama pull mock|ends in /v1", 1),
        (Status(429, "insufficient_quota"), "credit", 1),
        (Status(400, "the request exceeds the available context size"), "--context-tokens", 1),
        (Status(413, TOO_LARGE.format(20_000)), "account's limit.*--reply-tokens", 7),
        (Status(400, OVERFULL.format(256)), "--context-tokens", 7),
        (Status(400, "no"), "Check the name", 4),
        (Raw("", 307, [("Location", "/v2/chat/completions")]), "redirects", 1),
    ],
)
def test_a_lasting_refusal_names_its_remedy(runs, spec, refusal, remedy, most_requests):
    with MockServer(then=refusal) as server, pytest.raises(RunError, match=remedy):
        ask(runs.adviser(spec, base_url=server.url))
    # Only chat completions have `stream_options`, which are dropped last.
    assert len(server.requests) == most_requests + (remedy == "Check the name" and spec == "openai:mock")


@pytest.mark.parametrize(
    "odd",
    [
        Status(400, "content_filter"),
        Raw('{"choices": []}'),
        Raw('{"choices": [{"message": null}], "usage": {"prompt_tokens": "many"}}'),
        Raw(json.dumps({"choices": [{"message": {"reasoning_content": vector_reply([9, 9])}}]})),
    ],
)
def test_an_odd_answer_costs_one_call(runs, odd):
    in_parts = Raw(json.dumps({"choices": [{"message": {"content": [{"type": "text", "text": GOOD}]}}]}))
    with MockServer([odd, in_parts]) as server:
        assert ask(runs.adviser("openai:mock", base_url=server.url)) == [1, 2]
    assert [call["prompt_tokens"] > 0 for call in runs.calls()] == [True, True]


def test_ollama_is_told_the_context_size_and_says_whether_it_sees(runs):
    card = {"model_info": {"general.architecture": "x", "x.context_length": 8192}, "capabilities": ["completion"]}
    with MockServer(then=GOOD, card=card) as server:
        adviser = runs.adviser("ollama:gpt-oss:20b", base_url=server.url)
        ask(adviser, images=[b"png"])
        ask(runs.adviser("ollama:gpt-oss:20b", "other", base_url=server.url, context_tokens=4000))
    assert (adviser.context_tokens, adviser.sees_images) == (8192, False)
    assert [body["options"]["num_ctx"] for body in server.requests] == [8192, 4000]
    assert server.requests[0]["model"] == "gpt-oss:20b" and "images" not in server.requests[0]["messages"][0]


def test_a_servers_context_size_leaves_room_for_the_prompt(runs):
    with MockServer([GOOD], card={"data": [{"id": "other"}, {"id": "mock", "max_model_len": 2048}]}) as server:
        adviser = runs.adviser("openai:mock", base_url=server.url)
        ask(adviser, "1" * 1000)
    assert (adviser.context_tokens, server.requests[0]["max_tokens"]) == (2048, 1048)


def test_prompts_are_fitted_to_ollama_behind_its_openai_address(runs):
    with MockServer([GOOD], card={"data": [{"id": "mock", "owned_by": "library"}]}) as server:
        assert runs.adviser("openai:mock", base_url=server.url).context_tokens == 4096


@both
def test_images_go_with_the_last_message(runs, spec):
    with MockServer([GOOD, Status(500, "image input is not supported")]) as server:
        adviser = runs.adviser(spec, base_url=server.url, vision=True)
        ask(adviser, images=[b"first", b"second"])
        with pytest.raises(RunError, match="--evidence text"):
            ask(adviser, images=[b"first"])
    sent = json.dumps(server.requests[0]["messages"][-1])
    assert sent.index(base64.b64encode(b"first").decode()) < sent.index(base64.b64encode(b"second").decode())


def test_a_server_that_takes_too_few_images_is_not_called_blind(runs):
    with MockServer([Status(400, "At most 1 image(s) may be provided in one prompt.")]) as server:
        adviser = runs.adviser("openai:mock", base_url=server.url, vision=True)
        with pytest.raises(RunError, match="take 2 images"):
            ask(adviser, images=[b"first", b"second"])


def test_a_silently_cut_prompt_is_reported_once(runs, caplog):
    with MockServer(then=Text(GOOD, prompt_tokens=2048)) as server:
        adviser = runs.adviser("openai:mock", base_url=server.url)
        ask(adviser, "0.5, " * 500)
        assert not caplog.text
        ask(adviser, "0.5, " * 3000)
        ask(adviser, "0.5, " * 3000)
    assert caplog.text.count("dropped part of it") == 1


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("", "http://127.0.0.1:11434"),
        ("localhost:80", "http://localhost:80"),
        ("[::1]", "http://[::1]:11434"),
        ("::1", "http://[::1]:11434"),
        ("[::]:99", "http://[::1]:99"),
        (":99", "http://127.0.0.1:99"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        ("localhost/", "http://localhost:11434"),
        ("localhost/models/", "http://localhost:11434/models"),
        (' "localhost:99" ', "http://localhost:99"),
        ("'https://localhost/'", "https://localhost"),
        ("http://:99", "http://127.0.0.1:99"),
    ],
)
def test_ollama_host(monkeypatch, host, address):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert default_address() == address


@pytest.mark.parametrize(("total", "written"), [(1016, 996), (444, 424), (None, 424)])
def test_thinking_that_gemini_counts_only_in_the_total_is_charged(runs, total, written):
    usage = {"prompt_tokens": 20, "completion_tokens": 424, "total_tokens": total}
    with MockServer([Raw(json.dumps({"choices": [{"message": {"content": GOOD}}], "usage": usage}))]) as server:
        adviser = runs.adviser("openai:mock", base_url=server.url)
        ask(adviser)
    assert (adviser.budget.prompt_tokens, adviser.budget.completion_tokens) == (20, written)


@pytest.mark.parametrize(
    ("error", "pause"),
    [
        ({"details": [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "58s"}]}, 59),
        ({"details": [{"retryDelay": "45.5s"}]}, 46.5),
        ({"message": "Rate limit reached on tokens per minute (TPM). Please try again in 7.25s."}, 8.25),
    ],
)
def test_a_wait_stated_in_the_body_is_honoured(runs, pauses, error, pause):
    with MockServer([Raw(json.dumps([{"error": error}]), 429), GOOD]) as server:
        assert ask(runs.adviser("openai:mock", base_url=server.url)) == [1, 2]
    assert pauses == [pause]


@both
@pytest.mark.parametrize(
    "failure",
    [
        Raw('{"error": "prediction aborted, token repeat limit reached"}', 500),
        Raw('{"error": "error parsing tool call: raw=\'an API key\'"}', 500),
        Status(403, 'm requires moderation on OpenAI. Your input was flagged for "violence".'),
    ],
)
def test_a_failed_draw_or_a_flagged_prompt_costs_a_call_and_gets_a_new_seed(runs, spec, failure, pauses, caplog):
    with MockServer([failure, failure, GOOD]) as server:
        assert ask(runs.adviser(spec, base_url=server.url)) == [1, 2]
    assert len({body.get("options", body)["seed"] for body in server.requests}) == len(runs.calls()) == 3
    assert pauses == [] and caplog.text.count("counts as an empty reply") == 1


def test_a_cut_off_that_comes_as_an_error_is_charged_and_changes_no_parameter(runs):
    text = "Could not finish the message because max_tokens or model output limit was reached."
    with MockServer([Status(400, text), GOOD]) as server:
        assert ask(runs.adviser("openai:mock", base_url=server.url, reply_tokens=500)) == [1, 2]
    assert [(call["cut_off"], call["completion_tokens"]) for call in runs.calls()] == [(True, 500), (False, 10)]
    assert server.requests[1]["max_tokens"] == 500


def test_an_answer_that_ollama_has_not_done_is_not_used(runs):
    with MockServer([Raw(json.dumps({"message": {"content": vector_reply([9, 9])}, "done": False})), GOOD]) as server:
        assert ask(runs.adviser("ollama:mock", base_url=server.url)) == [1, 2]


@pytest.mark.parametrize(("status", "text"), [(413, TOO_LARGE), (429, TOO_LARGE), (400, OVERFULL)])
def test_the_cap_is_lowered_for_a_server_that_counts_it_with_the_prompt(runs, status, text, pauses):
    def counts_both(body):
        content = body["messages"][0]["content"]
        prompt = len(content) if isinstance(content, str) else 7000  # an image, which our estimate leaves out
        return Status(status, text.format(body["max_tokens"])) if prompt + body["max_tokens"] > 8000 else GOOD

    with MockServer(then=counts_both) as server:
        adviser, caps = runs.adviser("openai:mock", base_url=server.url), []
        for prompt, images in [("1" * 500, []), ("1" * 600, []), ("1" * 1900, [b"png"]), ("1" * 500, [])]:
            assert ask(adviser, prompt, images=images) == [1, 2]
            caps.append([body["max_tokens"] for body in server.requests])
            server.requests.clear()
    assert caps == [[15_884, 7942, 3971], [3971], [3971, 1985, 992], [3971]] and pauses == []


@pytest.mark.parametrize(("effort", "think"), [("none", False), ("False", False), ("on", True), ("Low", "low")])
def test_ollamas_thinking_is_a_switch_or_a_level(runs, effort, think):
    with MockServer([GOOD]) as server:
        ask(runs.adviser("ollama:mock", base_url=server.url, reasoning_effort=effort))
    assert server.requests[0]["think"] == think
