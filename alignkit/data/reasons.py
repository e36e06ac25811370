"""What is counted about rows, in words."""

#: Why a row is dropped, and the cure. The keys appear in `summary.json`.
DROP_REASONS = {
    "empty_answer": "an answer is blank, or the assistant has no turn",
    "prompt_too_long": "the prompt leaves no room for an answer; raise data.max_length, or set data.long_prompts=cut",
    "identical_answers": "the compared answers are the same",
    "identical_after_truncation": "the answers differ only past data.max_length; raise it",
    "different_prompts": "the compared conversations part at a turn that is not the assistant's",
    "tied_scores": "all answers have the same score",
    "undesirable": "`label` is false, and this method learns from good answers only",
}
#: What is counted about rows that are kept.
NOTES = {
    "truncated": "an answer is cut at data.max_length, and so has no end token",
    "prompt_cut": "the oldest turns of the prompt are cut",
    "no_prompt": "the row has an answer but no prompt",
    "control_token": "the text holds one of the template's control tokens, which is kept as plain text",
}
#: Why a source leaves out a stored row. These do not count towards `data.max_dropped`.
LEFT_OUT = {
    "filtered": "`where` does not hold, or the function of `format` gave nothing",
    "deleted": "the message is marked as deleted, or failed its review",
    "orphan": "an earlier message of its conversation is missing or dropped",
}
