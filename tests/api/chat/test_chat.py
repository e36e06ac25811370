"""`alignkit chat`, against transformers, with piped and typed input."""

import io
import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import alignkit
from alignkit import UserError, chat
from alignkit.core.escaping import visible
from alignkit.decoding.greedy import Greedy
from tests.support import templates, tiny
from tests.support.tiny import assistant, user

SHORT = "decoder.max_new_tokens=6"
MESSAGES = ["the red cat", "a dog sings", "good bird"]
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Its height.", "parameters": {}}}]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>'


class Keyboard(io.StringIO):
    """Typed input. The line `^C` stands for Ctrl-C at the prompt."""

    def isatty(self):
        return True

    def readline(self):
        line = super().readline()
        if line == "^C\n":
            raise KeyboardInterrupt
        return line


@pytest.fixture
def piped(cli, monkeypatch):
    def run(data, *arguments):
        data = data.encode() if isinstance(data, str) else data
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), encoding="ascii"))
        return cli("chat", *arguments)

    return run


@pytest.fixture
def typed(cli, monkeypatch):
    def run(text, *arguments):
        monkeypatch.setattr("sys.stdin", Keyboard(text))
        return cli("chat", *arguments)

    return run


@pytest.fixture
def script(monkeypatch):
    """Makes `greedy` write the given text, whatever the model would. A `!` in it stands for Ctrl-C."""

    def set_script(tokenizer, text):
        tokens = iter(tokenizer.encode(text, add_special_tokens=False))

        def step(self, session, logits, generators):
            token = next(tokens)
            if tokenizer.decode(token) == "!":
                raise KeyboardInterrupt
            return torch.tensor([token])

        monkeypatch.setattr(Greedy, "step", step)

    return set_script


def rows_of(stdout):
    return [json.loads(line) for line in stdout.splitlines()]


def said(row):
    return [message["content"] for message in row["prompt"] if message["role"] == "user"]


def plain_replies(model, messages, history=()):
    """The replies of a chat loop on transformers alone."""
    tokenizer, history = tiny.tokenizer(), list(history)
    for text in messages:
        history.append(user(text))
        ids = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=False)
        new = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :].tolist()
        history.append(assistant(tokenizer.decode([token for token in new if token not in (1, 2, 3, 4)])))
    return [message["content"] for message in history if message["role"] == "assistant"]


def test_several_turns_equal_transformers(llama):
    system = {"role": "system", "content": "fast: slow"}
    expected = plain_replies(AutoModelForCausalLM.from_pretrained(llama), MESSAGES, [system])
    rows = chat(llama, MESSAGES, [SHORT], system="fast: slow")
    assert [row["completion"] for row in rows] == expected and len(set(expected)) == 3
    assert rows[1]["prompt"] == [system, user(MESSAGES[0]), assistant(expected[0]), user(MESSAGES[1])]


def test_models_keep_their_own_histories_and_adapters_share_the_base(llama, piped, monkeypatch):
    torch.manual_seed(1)
    lora = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=64)
    get_peft_model(AutoModelForCausalLM.from_pretrained(llama), lora).save_pretrained("adapter")
    of_base = plain_replies(AutoModelForCausalLM.from_pretrained(llama), MESSAGES)
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), "adapter")
    of_adapter = plain_replies(adapted, MESSAGES)

    loads = []
    load = transformers.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", lambda name, **options: loads.append(name) or load(name, **options)
    )
    code, stdout, _ = piped("\n".join(MESSAGES), llama, "adapter", SHORT, "--json")
    rows = rows_of(stdout)
    assert code == 0 and len(loads) == 1
    assert [row["model"] for row in rows] == [llama, "adapter"] * 3
    assert [row["completion"] for row in rows[0::2]] == of_base != of_adapter
    assert [row["completion"] for row in rows[1::2]] == of_adapter


def test_a_run_and_its_last_checkpoint_give_the_same_replies(recipe, llama):
    alignkit.train(recipe, {"train.save_steps": 1, "train.learning_rate": 0.05})
    checkpoint = max(path.parent for path in Path("run/checkpoints").glob("*/state.json"))
    of_base, of_run, of_checkpoint = (row["completion"] for row in chat([llama, "run", checkpoint], "red", [SHORT]))
    assert of_base != of_run == of_checkpoint


@pytest.mark.parametrize("decoder", ["sample", "beam", "contrastive_search", "best_of_n"])
def test_the_first_reply_is_what_generate_gives(decoder, llama, capsys, monkeypatch):
    overrides = {"decoder": {"name": decoder, "max_new_tokens": 6}, "seed": 3}
    if decoder == "best_of_n":
        overrides["reward"] = lambda completions, **_: [len(turns[0]["content"]) for turns in completions]
    (expected,) = alignkit.generate(llama, prompt="red", overrides=overrides)
    monkeypatch.setattr("sys.stdin", io.StringIO("red\n"))
    (row,) = chat(llama, overrides=overrides)
    assert row["completion"] == expected["completion"]
    assert capsys.readouterr().out == visible(expected["completion"]) + "\n"


def test_text_is_printed_while_the_reply_is_generated(llama, piped, script, monkeypatch, capsys):
    script(tiny.tokenizer(), "red cat sleeps<|end|>")
    step, printed = Greedy.step, []
    monkeypatch.setattr(Greedy, "step", lambda *own: printed.append(capsys.readouterr().out) or step(*own))
    assert piped("hello", llama)[:2] == (0, "\n")
    assert printed == ["", "red", " cat", " sleeps"]


def test_piped_output_has_only_the_replies_and_no_escapes(llama, piped, script):
    script(tiny.tokenizer(), "red\x1b[2J\r日\r\nx<|end|><|end|>cat<|end|>")
    assert piped("a\nb\nc\n", llama) == (0, "red\\x1b[2J\\r日\r\nx\n\ncat\n", "[The reply is empty.]\n")


def test_several_models_are_named(llama, piped, script):
    script(tiny.tokenizer(), "red<|end|>cat<|end|>")
    assert piped("a", llama, llama)[1] == f"[{llama}]\nred\n\n[{llama}]\ncat\n\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_what_a_line_means(ending, llama, piped):
    lines = ["\ufeffrouge é", "", '"""', "/clear", "", "  x", '"""', "//undo", "/etc/hosts", "/exit", "never"]
    code, stdout, _ = piped(ending.join(lines), llama, "decoder.max_new_tokens=1", "--json")
    assert (code, said(rows_of(stdout)[-1])) == (0, ["rouge é", "/clear\n\n  x", "/undo", "/etc/hosts"])


def test_clear_undo_and_retry(llama, piped):
    lines = "a\n/clear\nb\nc\n/undo\nd\n/retry\n"
    rows = rows_of(piped(lines, llama, SHORT, "decoder.name=sample", "--system", "s", "--json")[1])
    assert [said(row) for row in rows] == [["a"], ["b"], ["b", "c"], ["b", "d"], ["b", "d"]]
    assert all(row["prompt"][0] == {"role": "system", "content": "s"} for row in rows)
    assert rows[3]["prompt"] == rows[4]["prompt"] and rows[3]["completion"] != rows[4]["completion"]


def test_at_a_terminal_ctrl_c_stops_the_reply_and_mistakes_lose_nothing(llama, typed, script):
    script(tiny.tokenizer(), "red cat!!dog<|end|>")
    code, stdout, stderr = typed(f"a\n^C\n/clera\n{'red ' * 600}\nb\nc\n", llama, "--json")
    rows = rows_of(stdout)
    assert code == 0 and [row["finished"] for row in rows] == [False, False, True]
    assert rows[2]["prompt"] == [user("a"), assistant("red cat"), user("b"), assistant(""), user("c")]
    assert "/clera is no command" in stderr and "context of 512 tokens" in stderr


def test_with_piped_input_ctrl_c_ends_the_command(llama, piped, script):
    script(tiny.tokenizer(), "red cat!dog<|end|>")
    code, stdout, _ = piped("a\nb\n", llama)
    assert code != 0 and stdout == "red cat"


def test_the_oldest_exchanges_leave_a_full_context(caplog):
    folder = tiny.save_model("short", "gpt2", max_position_embeddings=96)
    messages = [f"{word} cat" for word in tiny.WORDS[:7]]
    rows = chat(folder, messages, [SHORT], system="good")

    def length(conversation):
        return len(tiny.tokenizer().apply_chat_template(conversation, add_generation_prompt=True, return_dict=False))

    system, history = {"role": "system", "content": "good"}, []
    for text, row in zip(messages, rows, strict=True):
        history.append(user(text))
        candidates = ([system, *history[start:]] for start in range(0, len(history), 2))
        assert row["prompt"] == next(own for own in candidates if length(own) + 6 <= 96)
        history.append(assistant(row["completion"]))
    assert 1 < len(said(rows[-1])) < 7 and "outgrown the context of 96 tokens" in caplog.text


def test_a_reply_may_be_longer_than_generates_default_and_says_when_it_is_cut(llama, piped, script):
    script(tiny.tokenizer(), " red" * 130 + "<|end|>" + " red" * 6)
    assert piped("a", llama) == (0, " red" * 130 + "\n", "")
    assert "cut off after 6 tokens. Raise decoder.max_new_tokens" in piped("a", llama, SHORT)[2]


def test_a_base_model_continues_each_message(caplog):
    base = tiny.save_model("base", template=None)
    expected = alignkit.generate(base, MESSAGES, [SHORT])
    rows = chat({"mine": base}, MESSAGES, [SHORT])
    assert rows == [{"model": "mine", "finished": False} | row for row in expected]
    assert "mine has no chat template" in caplog.text
    assert (
        said(chat(base, MESSAGES, {"model.chat_template": tiny.TEMPLATE, "decoder.max_new_tokens": 1})[2]) == MESSAGES
    )


def test_reasoning_and_calls_are_shown_apart_and_calls_get_results(piped, script):
    tokenizer = templates.tokenizer("qwen3")
    folder = templates.save_model("qwen", tokenizer)
    Path("tools.json").write_text(json.dumps(TOOLS), encoding="utf-8-sig")
    replies = f"<think>\nso\n</think>\n\nWait.\n{CALL}\n{CALL}<|im_end|>High.<|im_end|>"
    lines = "tide?\n/tool 3 m\n/tool 4 m\n"

    script(tokenizer, replies)
    shown_call = '[tool call] {"name": "tide", "arguments": {"port": "Oban"}}\n'
    shown = (0, f"Wait.\n{shown_call * 2}High.\n", "[reasoning]\nso\n[end of reasoning]\n")
    assert piped(lines, folder, "tools=tools.json") == shown

    script(tokenizer, replies)
    first, second = rows_of(piped(lines, folder, "tools=tools.json", "--json")[1])
    assert (first["reasoning_content"], len(first["tool_calls"]), first["tools"]) == ("so", 2, TOOLS)
    assert second["prompt"][2:] == [{"role": "tool", "content": "3 m"}, {"role": "tool", "content": "4 m"}]


def test_template_arguments_reach_the_template_or_are_reported(llama, caplog):
    template = "{{ mood }}" + tiny.TEMPLATE
    overrides = {"model.chat_template": template, "decoder.max_new_tokens": 6}
    settings = overrides | {"chat_template_kwargs": {"mood": "slow dog", "mode": 1}}
    rows = chat(llama, MESSAGES[:2], settings)
    assert caplog.text.count("does not use `chat_template_kwargs.mode`") == 1
    assert rows[0]["completion"] == alignkit.generate(llama, prompt=MESSAGES[0], overrides=settings)[0]["completion"]
    assert rows[0]["completion"] != chat(llama, MESSAGES[0], overrides)[0]["completion"]


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        ("a", ["reward"], "reward is a reward model or a classifier"),
        ("a", ["base", "--system", "s"], "base has no chat template for a system prompt"),
        ("a", ["./missing"], "no such model folder"),
        ("a", ["decoder.temprature=1"], "decoder.temprature: unknown key"),
        ("a", ["model.name=other"], "takes its models as arguments"),
        ("a", ["tools=none.json"], "none.json cannot be read"),
        ("a", ["--system", "red " * 600], "Shorten it, or the system prompt"),
        ("\n" + "red " * 600, [], "line 2: leaves no room for a reply"),
        ("é".encode("latin-1"), [], "line 1 is not UTF-8"),
        ("red".encode("utf-16"), [], "line 1 is not UTF-8"),
        ("/tmp is full", [], "/tmp is no command"),
        ("/clear the table", [], "/clear takes no text"),
        ("/undo", [], "the conversation is empty"),
        ("/tool 3", [], "no tool call waits"),
    ],
    ids=range(14),
)
def test_mistakes_are_refused_before_weights_load(data, arguments, message, llama, piped, no_weights):
    if "reward" in arguments:
        tiny.save_encoder("reward", ["score"])
    if "base" in arguments:
        tiny.save_model("base", template=None)
    code, stdout, stderr = piped(data, llama, *arguments)
    assert (code, stdout) == (2, "") and message in stderr


def test_python_checks_all_messages_before_weights_load(llama, no_weights):
    with pytest.raises(UserError, match="message 2: leaves no room"):
        chat(llama, ["red", "red " * 600])
    with pytest.raises(UserError, match="at least one model"):
        chat([], "red")


def test_empty_input_loads_nothing(llama, piped, no_weights):
    assert piped("\n", llama) == (0, "", "warning: The input had no message. Each of its lines is one.\n")


def test_a_closed_pipe_ends_the_chat_without_a_message(llama, piped, monkeypatch):
    def write_to_closed_pipe(stream, text):
        raise BrokenPipeError(32, "Broken pipe")

    monkeypatch.setattr("alignkit.api.chat.terminal._put", write_to_closed_pipe)
    assert piped("a\nb\n", llama, SHORT) == (1, "", "")
