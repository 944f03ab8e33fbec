import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from visionkern.data.caption_lists import read_captions

ROWS = [("a.jpg", 'A "big" cat, asleep'), ("b é.jpg", "Un café; noir")]


def write(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([("File name", "caption"), *rows])
    return path


def read(path):
    return [(each.path.name, each.caption) for each in read_captions(path, None)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_tables_as_spreadsheets_save_them(tmp_path, encoding, delimiter):
    assert read(write(tmp_path / "a.csv", [*ROWS, ("", "")], encoding, delimiter=delimiter)) == ROWS


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("above", "delimiter"),
    [
        ("", ";"),
        ("sep=;\n", ";"),
        ("sep=^\n", "^"),
        ('Mine, "all; 24\n\n,,\n', "\t"),
        ("a;b;c\n", ","),
    ],
)
def test_what_stands_above_the_header_is_skipped(tmp_path, above, delimiter, end):
    path = write(tmp_path / "a.csv", ROWS, delimiter=delimiter, lineterminator="\n")
    path.write_text(above + path.read_text("utf-8"), "utf-8", newline=end)
    assert read(path) == ROWS and read_captions(path, None)[0].id == above.count("\n") + 2


def test_columns_that_name_two_images_are_refused(tmp_path):
    for name in "a.jpg", "b.jpg":
        (tmp_path / name).write_text(name)
    (tmp_path / "a.csv").write_text("image,file_name,caption\n7,a.jpg,a cat\nb.jpg,a.jpg,a dog\n")
    with pytest.raises(ValueError, match=r"a.csv: line 3: its file name is of .*a.jpg, but its image is of"):
        read(tmp_path / "a.csv")


def test_tabs_without_quotes(tmp_path):
    rows = [*ROWS, ("c.jpg", '"Stop, said the sign'), ("d.jpg", '"Go" on a sign')]
    (path := tmp_path / "a.tsv").write_text(
        "".join(f"{a}\t{b}\n" for a, b in [("image", "text"), *rows]), "utf-8"
    )
    assert read(path) == rows


def test_json_lines_and_cocos_caption_files(tmp_path):
    lines = (json.dumps({"file_name": name, "text": caption}) for name, caption in ROWS)
    (tmp_path / "a.jsonl").write_text("\r\r\n".join(lines))
    images = [{"id": i, "file_name": name, "width": 4, "height": 4} for i, (name, _) in enumerate(ROWS)]
    notes = [{"id": i, "image_id": i % 2, "caption": ROWS[i % 2][1]} for i in range(3)]
    (tmp_path / "a.json").write_text(json.dumps({"images": images, "annotations": notes}))
    assert read(tmp_path / "a.jsonl") == ROWS and sorted(read(tmp_path / "a.json")) == [ROWS[0], *ROWS]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", "a.jpg,a cat\n", "needs a file_name and a caption"),
        ("a.csv", "image,caption\na.jpg,a cat, asleep\n", "line 2.*put quotes"),
        ("a.csv", 'image,caption\na.jpg,"a cat\nb.jpg,a dog\n', "end of data"),
        ("a.csv", "image,caption,caption\na.jpg,a,b\n", "two columns are named caption"),
        ("a.csv", "image,caption\n", "has no captions"),
        ("a.jsonl", '{"image": "a.jpg", "text": "a"}\n[]\n', "line 2.*an object"),
    ],
)
def test_faults_are_named(tmp_path, name, content, said):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=said):
        read(tmp_path / name)


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters='",\n\t;')))
def test_any_caption_comes_back(tmp_path_factory, caption):
    path = write(tmp_path_factory.getbasetemp() / "any.csv", [("a.jpg", caption)], quoting=csv.QUOTE_ALL)
    assert read(path) == [("a.jpg", caption)]


def test_a_quoted_tab_is_text(tmp_path):
    (tmp_path / "c.tsv").write_text('file_name\tcaption\na.jpg\t"a\tb"\n')
    assert [x.caption for x in read_captions(tmp_path / "c.tsv", None)] == ["a\tb"]


@pytest.mark.parametrize("name", ["../val/a.jpg", "images/2023/a.jpg", "upload/2023/a.jpg", "b.jpg"])
def test_no_other_image_stands_in_for_a_missing_one(tmp_path, name):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.jpg").touch()
    (tmp_path / "c.csv").write_text(f"file_name,caption\n{name},x\n")
    assert not read_captions(tmp_path / "c.csv", None)[0].path.exists()
    (tmp_path / "c.csv").write_text("file_name,image,caption\nb.jpg,a.jpg,x\n")
    with pytest.raises(ValueError, match="correct one"):
        read_captions(tmp_path / "c.csv", None)
