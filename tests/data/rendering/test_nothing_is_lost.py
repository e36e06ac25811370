"""What a row holds reaches the model or is reported: reasoning in tags, tools, and the template's arguments."""

import pytest

from alignkit import UserError
from alignkit.config.schema import Reward
from alignkit.data.conversation import Message
from alignkit.data.formats.parsing import parse_row
from alignkit.data.rendering.classifier_renderer import ClassifierRenderer
from alignkit.data.rendering.renderer import Renderer
from alignkit.data.selection import COMPLETION_FORMATS, Dropped, RowNeeds, Selector
from alignkit.models.locate import locate
from alignkit.rewards.classifiers import ClassifierScorer
from alignkit.rewards.combined import Rewards
from alignkit.rewards.scorer import RewardInput
from tests.support import templates
from tests.support.tiny import assistant, user

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Its height.", "parameters": {}}}]
THINKING_TEMPLATES = ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill"]


def render(renderer, **row):
    """The prompt's text, the completion's text, and the notes."""
    group, notes = renderer.group(parse_row(row, ["prompt_completion"]))
    decode = renderer.tokenizer.decode
    return decode(group.prompt), decode(group.answers[0].tokens), notes


@pytest.mark.parametrize("template", THINKING_TEMPLATES)
@pytest.mark.parametrize(
    ("prefill", "completion", "trained"),
    [
        ("<think>\nLet me", assistant(" see\n</think>\n\n42"), " see\n</think>\n\n42"),
        ("<think>\nLet me", assistant("42") | {"reasoning_content": " see"}, " see\n</think>\n\n42"),
        ("<think>\n\n</think>\n\n", assistant("42"), "42"),
    ],
)
def test_a_prefill_with_think_tags_is_given_as_it_is_written(template, prefill, completion, trained):
    renderer = Renderer(templates.tokenizer(template))
    prompt, text, notes = render(renderer, prompt=[user("red"), assistant(prefill)], completion=[completion])
    assert prompt.endswith(prefill) and prompt.count("<think>") == 1
    end_token = renderer.tokenizer.decode(renderer.chat.control_tokens.end_tokens[0])
    assert text.rstrip() == trained + end_token and notes == []


@pytest.mark.parametrize("template", THINKING_TEMPLATES)
def test_a_completion_that_is_cut_off_in_its_reasoning_has_one_open_block(template):
    renderer = Renderer(templates.tokenizer(template))
    prompt, text, notes = render(renderer, prompt=[user("red")], completion=[assistant("<think>\nloop loop")])
    whole = prompt + text
    assert "<think>\nloop loop<" in whole and whole.count("think>") == 1 and notes == []


@pytest.mark.parametrize("reasoning", ["good", "red"])
def test_a_reward_models_template_that_strips_reasoning_is_reported(reasoning):
    renderer = ClassifierRenderer(templates.tokenizer("deepseek_r1_distill"))
    _, text, notes = render(renderer, prompt=[user("red")], completion=[assistant(f"<think>{reasoning}</think>a")])
    assert reasoning not in text and notes == ["reasoning_dropped"]
    _, text, notes = render(renderer, prompt=[user("red")], completion=[assistant(f"{reasoning}\n\na")])
    assert reasoning in text and notes == []


@pytest.mark.parametrize("has_template", [True, False])
def test_a_reward_model_that_reads_neither_tools_nor_reasoning_says_so_once(has_template, caplog):
    tokenizer = templates.tokenizer("smollm2")
    folder = templates.save_model("model", tokenizer)
    if not has_template:
        tokenizer.chat_template = None
    scorer = ClassifierScorer(Reward(source=folder), locate(folder), tokenizer)
    sample = RewardInput({"prompt": [user("red")], "tools": TOOLS}, Message("assistant", "42", "so"))
    scorer.group(sample)
    scorer.group(sample)
    assert caplog.text.count("(tools_dropped)") == caplog.text.count("(reasoning_dropped)") == 1


@pytest.mark.parametrize("template", ["gptoss", "gemma4_v10", "qwen2_5"])
def test_a_lone_closing_tag_is_text_to_a_template_without_think_tags(template):
    content = "It writes </think> and then answers."
    _, text, notes = render(Renderer(templates.tokenizer(template)), prompt=[user("red")], completion=content)
    assert content in text and notes == []


def test_a_builtin_tool_is_written_or_refused():
    row = {"prompt": [user("red")], "completion": "cat", "tools": [{"type": "web_search"}]}
    prompt, _, notes = render(Renderer(templates.tokenizer("qwen3")), **row)
    assert "web_search" in prompt and notes == []
    with pytest.raises(UserError, match="has `tools`"):
        render(Renderer(templates.tokenizer("smollm2")), **row)


def test_an_argument_that_is_only_part_of_a_variables_name_is_unused():
    arguments = {"thinking": False, "enable_thinking": False}
    renderer = Renderer(templates.tokenizer("qwen3"))
    _, _, notes = render(renderer, prompt=[user("red")], completion="cat", chat_template_kwargs=arguments)
    assert notes == ["unused:chat_template_kwargs.thinking"]


def test_a_conversation_whose_question_is_blank_is_dropped():
    selector = Selector(Renderer(templates.tokenizer("smollm2")), RowNeeds(COMPLETION_FORMATS, "best"), 256)
    with pytest.raises(Dropped, match="empty_prompt"):
        selector("here", {"messages": [user(""), assistant("a")]})
    group, _ = selector("here", {"messages": [user("red"), assistant("a"), user("")]})
    assert len(group.answers) == 1


def test_a_column_that_a_function_looks_up_in_its_kwargs_counts_as_read():
    def correct(completions, level, **kwargs):
        return [float(kwargs["answer"][index] == kwargs.get("hint")) for index in range(len(completions))]

    columns = Rewards([Reward(source=correct)]).columns
    assert {"level", "answer", "hint"} <= columns and "other" not in columns
