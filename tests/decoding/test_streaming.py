"""The pieces that are shown while a completion grows add up to the completion."""

from functools import cache

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from alignkit.decoding.completions import Request
from alignkit.decoding.context import DecodingContext
from alignkit.decoding.greedy import Greedy
from alignkit.decoding.streaming import TextStream
from tests.support import templates
from tests.support.tiny import user

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>'
CHANNELS = "<|channel|>analysis<|message|>so é<|end|><|start|>assistant<|channel|>final<|message|>42 日本<|return|>"


@cache
def chat_setting(template):
    tokenizer = templates.tokenizer(template)
    messages = [user("6 times 7?")]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    ends = {tokenizer.eos_token_id, DecodingContext(tokenizer, frozenset()).end_of_turn}
    return DecodingContext(tokenizer, frozenset(ends)), Request(tuple(prompt), 0, row={"prompt": messages})


def streamed(context, request, text, stop_strings=()):
    """Each part's pieces that were written before the completion ended, each part's whole text, and the completion."""
    decoder = Greedy(stop_strings=list(stop_strings), max_new_tokens=1000)
    tokens = decoder.cut(context, request, tuple(context.tokenizer.encode(text, add_special_tokens=False)))
    pieces = {"reasoning": [], "content": []}
    stream = TextStream(context, request, decoder.stop_strings, lambda part, piece: pieces[part].append(piece))
    for length in range(1, len(tokens)):
        stream.update(tokens[:length])
    early = {part: list(own) for part, own in pieces.items()}
    completion = decoder.completion(context, request, tokens)
    stream.finish(completion)
    return early, {part: "".join(own) for part, own in pieces.items()}, completion


@given(
    st.text("ab é日🙂\n", min_size=1, max_size=20),
    st.lists(st.text("ab é日🙂\n", min_size=1, max_size=3), max_size=2),
)
def test_the_pieces_are_the_text_before_the_first_stop_string(text, stop_strings):
    _, whole, completion = streamed(*chat_setting("smollm2"), text, stop_strings)
    generated = next(
        text[:end] for end in range(len(text), 0, -1) if not any(s in text[: end - 1] for s in stop_strings)
    )
    first_stop = min((generated.index(stop) for stop in stop_strings if stop in generated), default=None)
    assert whole["content"] == completion.text
    if " " not in text and "\n" not in text:  # every other character ends a token
        assert whole["content"] == generated[:first_stop]


def test_a_character_is_written_as_soon_as_its_last_byte_is_there():
    early, _, _ = streamed(*chat_setting("smollm2"), "é日🙂 red cat<|im_end|>")
    assert early["content"] == ["é", "日", "🙂", " red", " cat"]


def test_the_start_of_a_stop_string_waits_until_it_turns_out_to_be_none():
    early, whole, _ = streamed(*chat_setting("smollm2"), "red#1#2 cat", ["#2"])
    assert early["content"] == ["red", "#1"] and whole["content"] == "red#1"


def test_byte_fallback_tokens_give_whole_characters():
    """As Llama 2's does, this tokenizer spoils a whole run of bytes while its last character is incomplete."""
    vocabulary = {token: index for index, token in enumerate(["</s>", "a", *(f"<0x{b:02X}>" for b in range(256))])}
    words = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    words.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    early, _, _ = streamed(DecodingContext(tokenizer, frozenset({0})), Request((1,), 0), "日本a語</s>")
    assert early["content"] == ["日", "本", "a", "語"]


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content"),
    [
        ("qwen3", "<think>\nso é\n</think>\n\n42 日本<|im_end|>", "so é", "42 日本"),
        ("qwen3", "<think>so</think>first<think>but</think>second<|im_end|>", "so\nbut", "first\nsecond"),
        ("qwen3", f"Wait.\n{CALL}<|im_end|>", "", "Wait."),
        ("qwen2_5", "<think>so</think>42<|im_end|>", "", "<think>so</think>42"),
        ("gptoss", CHANNELS, "so é", "42 日本"),
        ("olmo3_think", "so é</think>42</s>", "so é", "42"),
        ("deepseek_r1_distill", "so é\n</think>\n\n42</s>", "so é", "42"),
        ("llama3_1", '{"name": "tide", "parameters": {"port": "Oban"}}<|eot_id|>', "", ""),
        ("llama3_1", '{"red": 1}<|eot_id|>', "", '{"red": 1}'),
    ],
)
def test_reasoning_and_content_stream_apart_and_without_markup(template, text, reasoning, content):
    early, whole, _ = streamed(*chat_setting(template), text)
    assert whole == {"reasoning": reasoning, "content": content}
    assert {part: "".join(pieces) for part, pieces in early.items()} == whole


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen2_5", 'red <tool_call>\n{"name</tool_call> cat<|im_end|>'),
        ("qwen3", f"before{CALL}after<|im_end|>"),
        ("lfm2_v2", "red, print(blue) cat<|im_end|>"),
        ("gptoss", "<|channel|>commentary<|message|>aside<|end|><|return|>"),
    ],
)
def test_what_had_to_wait_is_written_at_the_end(template, text):
    _, whole, completion = streamed(*chat_setting(template), text)
    assert whole["content"] == completion.text != ""


def test_reasoning_that_is_cut_off_is_written_once():
    _, whole, _ = streamed(*chat_setting("deepseek_r1_distill"), "the red cat")
    assert whole == {"reasoning": "the red cat", "content": ""}


@given(
    st.lists(st.sampled_from(["<think>", "</think>", CALL, "<tool_call>", " red", "é", "\n", "<", "#"]), min_size=1),
    st.sampled_from([[], ["é#"], ["red\n"]]),
)
def test_any_mix_of_tags_streams_what_the_whole_turn_is_parsed_to(fragments, stop_strings):
    _, whole, completion = streamed(*chat_setting("qwen3"), "".join(fragments), stop_strings)
    assert whole["content"].split() == completion.text.split()
    assert whole["reasoning"].split() == completion.reasoning.split()
