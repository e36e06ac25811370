"""`generate --prompt TEXT`."""

import json

import pytest

import alignkit
from alignkit import UserError
from tests.support import tiny
from tests.support.tiny import user

SHORT = "decoder.max_new_tokens=5"


def test_a_chat_model_gets_each_text_as_the_users_turn(cli, llama):
    texts = ["the red", "a=b, [c]: ${d}", '[{"role": "system"}]']
    options = [word for text in texts for word in ("--prompt", text)]
    code, stdout, stderr = cli("generate", llama, *options, SHORT)
    expected = alignkit.generate(llama, [{"prompt": [user(text)]} for text in texts], [SHORT])
    assert (code, [json.loads(line) for line in stdout.splitlines()]) == (0, expected)
    assert "warning" not in stderr
    assert alignkit.generate(llama, prompt=texts[0], overrides=[SHORT], out="out.jsonl") == expected[:1]


def test_a_base_model_continues_the_text():
    base = tiny.save_model("base", template=None)
    assert alignkit.generate(base, prompt=["the red"], overrides=[SHORT]) == alignkit.generate(base, ["the red"], SHORT)


def test_a_string_among_prompts_stays_plain_text(llama):
    assert alignkit.generate(llama, ["the red"], [SHORT])[0]["prompt"] == "the red"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--prompt TEXT"),
        (["--prompt", "red", "--prompts", "rows.jsonl"], "cannot be combined"),
        (["--prompt", "red", "--prompt", " "], "--prompt 2 is blank"),
        (["--prompt", "caf\udce9"], "not UTF-8"),
        (["--prompt", "red " * 600], "context has 512"),
    ],
)
def test_mistakes_are_refused_before_weights_load(arguments, message, cli, llama, no_weights):
    code, stdout, stderr = cli("generate", llama, *arguments)
    assert (code, stdout) == (2, "") and message in stderr


def test_prompt_takes_only_text(llama):
    with pytest.raises(UserError, match="should be text"):
        alignkit.generate(llama, prompt=[user("red")])
