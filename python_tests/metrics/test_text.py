import pytest
from hypothesis import given
from hypothesis import strategies as st

from visionkern import Result, metrics

from .scenes import dataset, sample, truth


def test_edits_are_pooled_over_the_pages():
    data = dataset(
        sample(truth(0, 9, text="sitting"), truth(0, 9, text="up")), sample(truth(0, 9, text="No"))
    )
    # kitten is three edits from sitting.
    assert metrics.ocr_error(data, [Result(text="kitten up"), Result(text="no")]) == {
        "CER": 4 / 12,
        "WER": 2 / 3,
    }


def test_spacing_quotes_and_the_form_of_accents_are_no_errors():
    assert metrics.character_error_rate([" \u201ccafe\u0301\u2019s\u201d\r\n\nend"], ['"café\'s" end']) == 0


@given(st.text("abc", min_size=1), st.text("xyz"))
def test_each_added_or_dropped_character_is_one_error(text, extra):
    assert metrics.character_error_rate([text + extra], [text]) == len(extra) / len(text)
    assert metrics.character_error_rate([text], [extra + text]) == len(extra) / len(extra + text)


@pytest.mark.parametrize(
    ("texts", "truths", "message"),
    [("ab", "ab", "are lists"), (["a"], ["a", "b"], "1 texts but 2"), (["a"], [" "], "are empty")],
)
def test_mistakes(texts, truths, message):
    with pytest.raises((TypeError, ValueError), match=message):
        metrics.character_error_rate(texts, truths)
