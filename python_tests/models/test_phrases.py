import itertools
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from visionkern.models import phrases
from visionkern.models.phrases import noun_phrases


def found(sentence):
    return [sentence[start:end] for start, end in noun_phrases(sentence)]


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("A man riding a big brown horse on the beach.", ["A man", "a big brown horse", "the beach"]),
        ("Two dogs are near a traffic light", ["dogs", "a traffic light"]),
        ("A MAN WITH A RED UMBRELLA", ["A MAN", "A RED UMBRELLA"]),
        ("cat, dog; bird/horse. Cup", ["cat", "dog", "bird", "horse", "Cup"]),
        ('the "cat" (a kitten) and \u201ca dog\u201d', ["cat", "a kitten", "a dog"]),
        ("the man's hat isn't the dog\u2019s toy", ["the man", "hat", "the dog", "toy"]),
        ("it's a cat and they're dogs", ["a cat", "dogs"]),
        ("a black-and-white cat in white t-shirt", ["a black-and-white cat", "white t-shirt"]),
        ("\ta red\r\ncar  near\xa0a tree\n", ["a red\r\ncar", "a tree"]),
        ("🐈 a cat ❤️ a dog 👨‍👩‍👧", ["a cat", "a dog"]),
        ("İstanbul has a café and a cafe\u0301.", ["İstanbul", "a café", "a cafe\u0301"]),
        ("a dog with Emily", ["a dog", "Emily"]),
        ("", []),
        (" ... \n", []),
        ("is running quickly", []),
    ],
)
def test_phrases_are_cut_from_the_callers_string(sentence, expected):
    assert found(sentence) == expected


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("a bear behind a red stop sign", ["a bear", "a red stop sign"]),
        ("teddy bear near two sinks", ["teddy bear", "sinks"]),
        ("stop sign by a toilet and sink", ["stop sign", "a toilet", "sink"]),
        ("an orange and a black remote", ["an orange", "a black remote"]),
        ("a trash can by a parked car", ["a trash can", "a parked car"]),
        ("find the dog that is brown", ["the dog"]),
        ("birds fly and a man can swim", ["birds", "a man"]),
        ("a yellow and black bowl", ["black bowl"]),
    ],
)
def test_a_word_is_a_noun_or_not_by_its_neighbours(sentence, expected):
    assert found(sentence) == expected


def test_repeated_words_have_their_own_spans():
    assert noun_phrases("a cat and a cat") == [(0, 5), (10, 15)]


@given(st.lists(st.text(max_size=6) | st.sampled_from([" ", "the ", "cat", "'s", "-", "/", "\n", "\u0301"])))
def test_any_text_gives_ordered_spans_that_start_on_a_word(pieces):
    sentence = "".join(pieces)
    spans = noun_phrases(sentence)
    edges = list(itertools.chain(*spans))
    assert edges == sorted(edges)
    for start, end in spans:
        assert 0 <= start < end <= len(sentence)
        assert sentence[start].isalnum()
        assert not sentence[end - 1].isspace()


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", "a ", "The ", "THIS\n"]),
            st.sampled_from(["", "red ", "big  old ", "Well-known "]),
            st.sampled_from(["cat", "DOGS", "café", "pin\u0303ata", "traffic\tlight"]),
            st.sampled_from([" and ", ", ", ".\n", " 🙂 ", "\u2014", '" near "', "'s on ", " isn't on "]),
        )
    )
)
def test_planted_phrases_are_found_where_they_were_put(parts):
    sentence, spans = "", []
    for *words, gap in parts:
        spans.append((len(sentence), len(sentence) + len("".join(words))))
        sentence += "".join(words) + gap
    assert noun_phrases(sentence) == spans


def test_a_missing_textblob_names_the_extra(monkeypatch):
    phrases._tagger.cache_clear()
    monkeypatch.setitem(sys.modules, "textblob.en.taggers", None)
    with pytest.raises(ImportError, match=r"pip install 'visionkern\[text\]'"):
        noun_phrases("a cat")
