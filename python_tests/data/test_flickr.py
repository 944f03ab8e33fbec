import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from visionkern.data.annotations import read_dataset
from visionkern.data.dataset import Instance
from visionkern.data.flickr import parse_sentence

XML = """<annotation><size><width>20</width><height>10</height></size>
<object><name>1</name><name>2</name>
<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>5</xmax><ymax>6</ymax></bndbox></object>
<object><name>1</name><bndbox><xmin>7</xmin><ymin>1</ymin><xmax>9</xmax><ymax>3</ymax></bndbox></object>
<object><name>3</name><nobndbox>0</nobndbox><scene>1</scene></object></annotation>"""
SENTENCES = "[/EN#1/people Two men] in [/EN#3/scene/other a café] .\n[/EN#0/notvisual It] is [/EN#2/x Zoë]\n"


@pytest.fixture
def flickr(tmp_path):
    def flickr(xml=XML, sentences=SENTENCES, listing="12\n", encoding="utf-8", split="val"):
        for name, text in {
            "Annotations/12.xml": xml,
            "Sentences/12.txt": sentences,
            "val.txt": listing,
        }.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text.encode(encoding))
        return read_dataset(tmp_path, split=split)

    return flickr


def test_flickr(flickr, tmp_path):
    first, second = flickr().samples
    assert (first.id, first.path, first.size) == ("12#0", tmp_path / "12.jpg", (20, 10))
    assert (first.caption, second.caption) == ("Two men in a café .", "It is Zoë")
    assert first.instances == tuple(Instance(box, spans=((0, 7),)) for box in [(0, 1, 4, 5), (6, 0, 8, 2)])
    assert second.instances == (Instance((0, 1, 4, 5), spans=((6, 9),)),)


@pytest.mark.parametrize(
    "form",
    [
        {"encoding": "utf-8-sig"},
        {"encoding": "utf-16"},
        {
            "sentences": unicodedata.normalize("NFD", SENTENCES)
            .replace("\n", " \r\n\r\n")
            .replace(" in", "\u00a0 in")
        },
        {"xml": XML.replace(">5<", "> 5.0\r\n<"), "listing": "images\\12.jpg\r\n"},
        {"split": None},
    ],
)
def test_flickr_as_people_save_it(flickr, form):
    assert flickr(**form) == flickr()


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"xml": XML[:-3]}, "12.xml must be XML"),
        ({"xml": XML.replace(">5<", ">0<")}, "12.xml, object 1: .*negative size"),
        ({"sentences": "\n[/EN#1/people Two men"}, "12.txt, line 2: a phrase must read"),
        ({"listing": "12\n13\n12"}, r"(?s)line 3: image 12 is listed already.*13.txt is missing"),
        ({"split": "test"}, "no test.txt .* it has val"),
    ],
)
def test_flickrs_faults_are_named(flickr, form, message):
    with pytest.raises(ValueError, match=message):
        flickr(**form)


@given(st.lists(st.tuples(st.booleans(), st.from_regex(r"[aé.]{1,3}( b)?", fullmatch=True)), max_size=6))
def test_a_span_holds_the_words_of_its_phrase(parts):
    caption, phrases = parse_sentence(" ".join(f"[/EN#4/x {w}]" if marked else w for marked, w in parts))
    assert caption == " ".join(words for _, words in parts)
    assert [caption[slice(*span)] for _, span in phrases] == [words for marked, words in parts if marked]
