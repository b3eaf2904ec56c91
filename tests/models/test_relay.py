import time
from types import SimpleNamespace

import pytest
from mock_server import vector_reply

from reflectrl.base.errors import InputError, RunError
from reflectrl.models import relay
from reflectrl.models.adviser import open_adviser
from reflectrl.models.chat import Request
from reflectrl.models.settings import ModelSettings


class Person:
    """Stands in for the clock, and takes the next of `steps` whenever the relay pauses."""

    def __init__(self, folder):
        self.folder, self.spec, self.now, self.steps, self.answer = folder, f"relay:{folder}", 0.0, [], None

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 1000, "the relay waits for ever"
        if self.steps:
            self.steps.pop(0)()
        elif self.answer:
            for prompt in self.folder.glob("*.prompt.md"):
                if not (reply := self.folder / prompt.name.replace("prompt", "reply")).exists():
                    reply.write_text(self.answer(prompt))

    def saves(self, content, name="0001.reply.md"):
        self.steps.append(lambda: (self.folder / name).write_bytes(content))

    def idles(self, seconds):
        self.steps.append(lambda: setattr(self, "now", self.now + seconds))

    def presses_ctrl_c(self):
        def interrupt():
            raise KeyboardInterrupt

        self.steps.append(interrupt)

    def prompts(self):
        return sorted(path.name[:4] for path in self.folder.glob("*.prompt.md"))


@pytest.fixture
def person(tmp_path, monkeypatch):
    person = Person(tmp_path / "chat")
    monkeypatch.setattr(
        relay, "time", SimpleNamespace(sleep=person.sleep, monotonic=lambda: person.now, time=time.time)
    )
    return person


def its_number(prompt):
    return prompt.name[:4]


def ask(adviser, prompt="Go.", role="search", **fields):
    return adviser.ask(role, Request([{"role": "user", "content": prompt}], **fields), str)


def test_two_advisers_share_the_numbers_and_the_person_is_told_once(runs, person, caplog):
    person.answer = its_number
    search = runs.adviser(person.spec)
    critic = open_adviser(ModelSettings.parse(model=person.spec), runs.opened[0], budget=search.budget)
    assert [ask(search), ask(critic, role="critic"), ask(search)] == ["0001", "0002", "0003"]
    assert caplog.text.count("NNNN.reply.md") == 1 and "0003.prompt.md" in caplog.text


def test_images_lie_beside_the_prompt_which_names_them(runs, person):
    person.answer = lambda prompt: prompt.read_text()
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Look."}]
    prompt = runs.adviser(person.spec).ask("search", Request(messages, images=[b"a", b"b"]), str)
    assert prompt.startswith("# System\n\nBe brief.\n\n# User\n\nLook.") and "(0001.image2.png)" in prompt
    assert (person.folder / "0001.image2.png").read_bytes() == b"b"


@pytest.mark.parametrize(
    ("start", "rest", "pause"), [(b"It ", b"is.", 0.5), (b'{"a": ', b"1}", 5), (b"```\n", b"```", 5)]
)
def test_an_empty_or_half_written_reply_is_not_read(runs, person, start, rest, pause):
    person.saves(b"\xef\xbb\xbf \r\n")
    person.idles(600)
    person.saves(start)
    person.idles(pause)
    person.saves(start + rest)
    assert ask(runs.adviser(person.spec)) == (start + rest).decode()


@pytest.mark.parametrize("name", ["0001.reply.md", "0001.reply.md.txt", "0001.Reply.MD", "0001.reply.txt"])
def test_a_reply_is_read_as_editors_save_it(runs, person, name):
    person.saves(b"an old draft", "0001.reply.md~")
    person.idles(5)
    person.saves("\ufeffcafé\r\n{\r\n".encode(), name)
    assert ask(runs.adviser(person.spec)) == "café\n{"


def test_an_unreadable_reply_is_named_and_can_be_saved_again(runs, person, caplog):
    person.saves("café".encode("utf-16"))
    person.idles(5), person.idles(5)
    person.saves("café".encode())
    assert ask(runs.adviser(person.spec)) == "café"
    assert caplog.text.count("Save it again as UTF-8") == 1


def test_only_a_timeout_that_the_user_set_ends_the_wait(runs, person):
    with pytest.raises(RunError, match=r"within 2 s.*0001\.reply\.md"):
        ask(runs.adviser(person.spec, timeout=2))


def test_a_resumed_run_uses_the_reply_written_meanwhile_and_numbers_on(runs, person):
    person.answer = its_number
    adviser = runs.adviser(person.spec)
    ask(adviser)
    person.presses_ctrl_c()
    with pytest.raises(KeyboardInterrupt):
        ask(adviser)
    (person.folder / "0002.reply.md").write_text("meanwhile")
    adviser = runs.adviser(person.spec)
    assert [ask(adviser) for _ in range(3)] == ["0001", "meanwhile", "0003"]


def test_a_used_folder_answers_only_the_very_same_prompts(runs, person):
    person.answer = its_number
    assert ask(runs.adviser(person.spec), "Go\r\non.", images=[b"a"]) == "0001"
    (person.folder / "0002.reply.md").write_text("its prompt was deleted")
    assert ask(runs.adviser(person.spec, "other words"), "Stop.", images=[b"a"]) == "0003"
    assert ask(runs.adviser(person.spec, "other image"), "Go\r\non.", images=[b"b"]) == "0004"
    assert ask(runs.adviser(person.spec, "the same"), "Go\r\non.", images=[b"a"]) == "0001"
    assert person.prompts() == ["0001", "0003", "0004"]


@pytest.mark.parametrize(("path", "message"), [("file", "is a file"), ("file/below", "Cannot write")])
def test_an_unusable_folder_is_refused_up_front(runs, path, message):
    (runs.root / "file").touch()
    with pytest.raises(InputError, match=message):
        runs.adviser(f"relay:{runs.root / path}")


def test_a_search_runs_through_a_relay_and_again_from_its_folder(cli, person):
    search = ("search", "FrozenLake-v1", "--method", "r2po", "--iterations", 1, "--model", "relay:chat", "--json")
    person.answer = lambda prompt: vector_reply([int(its_number(prompt)) % 4] * 16)
    first = cli(*search).json
    person.answer = None
    assert cli(*search).json == first
    assert (first["model"], first["model_calls"], person.prompts()) == ("relay:chat", 2, ["0001", "0002"])


def test_a_sign_says_how_the_run_ended_and_is_gone_while_it_runs(cli, person):
    sign = person.folder / "ended.txt"
    person.presses_ctrl_c()
    search = ("search", "FrozenLake-v1", "--method", "props", "--iterations", 1, "--model", "relay:chat")
    assert cli(*search, "--out", "run").status == 130
    assert "stopped early" in sign.read_text()
    person.answer = lambda prompt: "" if sign.exists() else vector_reply([1] * 16)
    assert cli("resume", "run", "--json").json["model_calls"] == 1
    assert "has finished" in sign.read_text() and person.prompts() == ["0001"]
