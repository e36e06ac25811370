"""Which rows `prepare` drops as near duplicates, and its warning when it drops many."""

from itertools import product

import pytest

from alignkit.curation.similarity import BANDS, BUCKET_SIZE, NearDuplicates
from tests.support import tiny
from tests.support.preparing import clean_pairs, pair, prepared

PASSAGE = (
    "The city museum stands on the north bank of the river and holds the largest collection of maps in the country. "
    "It is open every day from nine to five, including public holidays. Entry is free for children under twelve, and "
    "guided tours leave from the main hall every hour. Dogs are welcome in the garden but not inside.\n\n"
)
DIFFERENT = [
    *("Is it open on Sundays?", "Is it open on Mondays?", "Is it not open on Sundays?", "Can I eat lunch there?"),
    *("Is 2+2 four?", "Is 2*2 four?", "Is 2.2 four?", "Is 22 four?", "Is -22 four?", "Is 22! four?"),
    *("Is Joana in?", "Is Joanna in?", "Is a nitrate in?", "Is a nitrite in?", "Is x != y?", "Is x = y?"),
    *("Is it typical?", "Is it atypical?", "周日开门吗", "周一开门吗"),
]


@pytest.mark.parametrize(
    "as_row",
    [
        lambda prompt: pair(prompt, "Yes.", "No."),
        lambda prompt: {"text": f"{prompt} Yes."},
        lambda prompt: {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": "Yes."}]},
    ],
    ids=["pairs", "text", "messages"],
)
def test_different_questions_on_one_passage_all_stay(as_row):
    result = prepared([as_row(PASSAGE + question) for question in DIFFERENT])
    assert (len(result.train), result.rejected) == (len(DIFFERENT), [])


def test_another_spelling_of_a_question_goes(caplog):
    spellings = [
        "Isn't the well-known museum open?",
        "ISN'T THE WELL-KNOWN MUSEUM OPEN?",
        "Isn't  the well-known\nmuseum open ?",
        'Isnt the "well known" museum open...',
        "Isn't the well-known musuem open?",
        "Isn't teh well-known museum open?",
        "Isn't the well-known musem open?",
    ]
    copies = tiny.write_rows("copies.jsonl", [pair(prompt, "Yes.", "No.") for prompt in spellings])
    result = prepared([tiny.write_rows("clean.jsonl", clean_pairs(50)), copies])
    assert [row["row"]["prompt"] for row in result.rejected] == spellings[1:]
    (warning,) = [message for message in caplog.messages if "dropped" in message]
    assert "copies.jsonl: 6 of 7 rows are dropped (6 near_duplicate)" in warning


def test_completions_with_another_number_stay():
    rows = [pair("How many maps?", f"{PASSAGE} So {count}.", "None.") for count in (41, 42)]
    assert prepared(rows).train == rows


@pytest.mark.parametrize(
    "values",
    [list(map(str, range(1000))), ["A" + "".join(letters) for letters in product("aeilmnorst", repeat=3)]],
    ids=["numbers", "names"],
)
def test_a_templated_set_stays_and_its_copies_are_found_with_few_comparisons(values):
    prompts = [f"Dogs are welcome in the garden. May the dog of visitor {value} come in?" for value in values]
    prompts += [prompts[3].upper(), prompts[5].replace("garden", "gadren")]
    compared = []

    def texts_of(index):
        compared.append(index)
        return [prompts[index], "Yes.", "No."]

    near = NearDuplicates(0.8, texts_of)
    matches = [near.match(index, [prompt, "Yes.", "No."], category=0) for index, prompt in enumerate(prompts)]
    assert matches == [None] * len(values) + [3, 5]
    assert len(compared) <= BANDS * BUCKET_SIZE * len(prompts)
