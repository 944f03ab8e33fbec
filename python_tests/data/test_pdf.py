import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from visionkern.data.pages import open_pages

BOX = "/MediaBox [0 0 200 100]"
HELVETICA = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>"


def stream(data, keys=""):
    data = data if isinstance(data, bytes) else data.encode()
    return f"<< /Length {len(data)} {keys} >>\nstream\n".encode() + data + b"\nendstream"


@pytest.fixture
def draw(tmp_path):
    """The grey of a PDF's one page at 72 dpi. Its contents are object 4, and `more` is object 5."""

    def draw(contents="", page=BOX, tree="", catalog="", more="null", font=HELVETICA):
        objects = [
            f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
            f"<< /Type /Pages /Kids [3 0 R] /Count 1 {tree} >>",
            f"<< /Type /Page /Parent 2 0 R /Contents 4 0 R {page} "
            f"/Resources << /Font << /F {font} >> /XObject << /X 5 0 R >> "
            "/ColorSpace << /Grey [/CalGray << /WhitePoint [1 1 1] >>] >> >> >>",
            stream(contents) if isinstance(contents, str) else stream(contents, "/Filter /FlateDecode"),
            more,
        ]
        file = b"%PDF-1.7\n"
        for number, body in enumerate(objects, 1):
            file += b"%d 0 obj\n%b\nendobj\n" % (number, body if isinstance(body, bytes) else body.encode())
        (path := tmp_path / "a.pdf").write_bytes(file + b"trailer << /Root 1 0 R >>\n%%EOF")
        with closing(open_pages(path, 72)) as pages:
            return np.array(pages.read(0).convert("L"))

    return draw


@pytest.mark.parametrize(
    ("page", "tree", "size"),
    [
        ("", BOX, (200, 100)),
        ("", f"{BOX} /CropBox [0 0 50 40] /Rotate 90", (40, 50)),
        (f"{BOX} /UserUnit 2.5", "", (500, 250)),
        ("/UserUnit 2 /Rotate 270", BOX, (200, 400)),
        (f"{BOX} /UserUnit 5 0 R", "", (600, 300)),
        (f"{BOX} /UserUnit 0", "", (200, 100)),
    ],
)
def test_a_pages_attributes(draw, page, tree, size):
    shown = draw("0 0 200 100 re f", page, tree, more="3")
    assert shown.shape == size[::-1] and not shown.any()


def test_an_ordinary_page_is_not_saved(draw, monkeypatch):
    monkeypatch.setattr("pypdfium2.PdfDocument.save", lambda *_: pytest.fail("saved"))
    assert not draw("0 0 612 792 re f", "/MediaBox [0 0 612 792]").any()


@pytest.mark.parametrize("catalog", ["", "/AcroForm << /Fields [] >>"])
@pytest.mark.parametrize("appearance", ["", "/AP << /N 5 0 R >>"])
def test_a_filled_field_is_drawn_without_its_form(draw, catalog, appearance):
    field = "/Subtype /Widget /FT /Tx /T (sum) /V (1234) /DA (/Helv 20 Tf 0 g) /F 4 /Rect [20 30 180 60]"
    text = stream("BT /F 20 Tf 2 8 Td (1234) Tj ET", "/Subtype /Form /BBox [0 0 160 30]")
    shown = draw(page=f"{BOX} /Annots [<< {field} {appearance} >>]", catalog=catalog, more=text)
    assert (shown < 128).sum() > 100


def unembedded(name, encoding, ordering):
    return (
        f"<< /Type /Font /Subtype /Type0 /BaseFont /{name} /Encoding /{encoding} /DescendantFonts [<< "
        f"/Type /Font /Subtype /CIDFontType0 /BaseFont /{name} /FontDescriptor << /Flags 6 >> "
        f"/CIDSystemInfo << /Registry (Adobe) /Ordering ({ordering}) /Supplement 2 >> >>] >>"
    )


@pytest.mark.parametrize(
    ("font", "letter"),
    [
        (unembedded("STSong-Light", "UniGB-UCS2-H", "GB1"), "发"),
        (unembedded("MSung-Light", "UniCNS-UCS2-H", "CNS1"), "發"),
        (unembedded("HeiseiMin-W3", "UniJIS-UCS2-H", "Japan1"), "あ"),
        (unembedded("HYSMyeongJo-Medium", "UniKS-UCS2-H", "Korea1"), "한"),
    ],
    ids=["simplified", "traditional", "japanese", "korean"],
)
@pytest.mark.skipif(not any(Path("/usr/share/fonts").rglob("*CJK*")), reason="needs fonts-noto-cjk")
def test_cjk_text_needs_no_embedded_font(draw, font, letter):
    ink, line = (draw(f"BT /F 60 Tf 20 30 Td <{ord(x):04x}> Tj ET", font=font) < 128 for x in (letter, "一"))
    assert ink.sum() > 400 and ink.any(1).sum() > 40 and 0 < line.any(1).sum() < 15


@pytest.mark.parametrize("glyph", ["zdotaccent", "afii10024"])
@pytest.mark.skipif(
    not any(Path("/usr/share/fonts").rglob("LiberationSans*")), reason="needs fonts-liberation"
)
def test_polish_and_cyrillic_need_no_embedded_font(draw, glyph):
    def shown(text, kind="Type1", name="Helvetica"):
        encoding = f"<< /BaseEncoding /WinAnsiEncoding /Differences [65 /{glyph}] >>"
        font = f"<< /Type /Font /Subtype /{kind} /BaseFont /{name} /Encoding {encoding} >>"
        return draw(f"BT /F 60 Tf 20 30 Td ({text}) Tj ET", font=font)

    plain, letter = shown("g"), shown("AA")
    assert (letter < 128).sum() > 200 and np.array_equal(shown("AA", "TrueType", "ArialMT"), letter)
    assert np.array_equal(shown("g"), plain)


def test_text_that_no_font_draws_is_an_error_unless_it_is_hidden(draw):
    font = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding << /Differences [65 /uniA000] >> >>"
    with pytest.raises(ValueError, match="no font here draws"):
        draw(f"BT /F 5 Tf 20 30 Td (A{'bcd' * 9}) Tj ET", font=font)
    assert not draw("0 0 200 100 re f BT 3 Tr /F 20 Tf 20 30 Td (AAA) Tj ET", font=font).any()


def test_greek_in_a_standard_font_and_in_a_type_3_font(draw):
    type_3 = (
        "<< /Type /Font /Subtype /Type3 /FontBBox [0 0 1 1] /FontMatrix [1 0 0 1 0 0] /FirstChar 97 "
        "/Widths [1] /Encoding << /Differences [97 /alpha] >> /CharProcs << /alpha 5 0 R >> >>"
    )
    for font in HELVETICA.replace("Helvetica", "Symbol"), type_3:
        shown = draw("BT /F 40 Tf 20 30 Td (aa) Tj ET", font=font, more=stream("1 0 d0 0 0 1 1 re f"))
        assert (shown < 128).sum() > 100


def test_a_damaged_page_is_no_blank_page(draw):
    image, placed = (
        "/Subtype /Image /Width 4 /Height 4 /BitsPerComponent 8 /ColorSpace /DeviceGray",
        "9 0 0 9 0 0 cm /X Do",
    )
    number = "BT /F 8 Tf 99 9 Td (7) Tj ET"
    for contents, more in [
        (placed, stream("not a picture", f"{image} /Filter /DCTDecode")),
        (f"{number} {placed}", stream("not a picture", f"{image} /Filter /DCTDecode")),
        (placed, stream("not a picture", f"{image} /Filter /JPXDecode")),
        (placed, stream("not a picture", f"{image} /Filter /JBIG2Decode")),
        (placed, "null"),
        (f"3 Tr {number} {placed}", "null"),
        (b"not deflated", "null"),
    ]:
        with pytest.raises(ValueError, match="damaged"):
            draw(contents, more=more)
    for contents, more in (
        ("", "null"),
        (zlib.compress(b"q Q"), "null"),
        ("BT /F 8 Tf () Tj [] TJ ET", "null"),
        (placed, stream("", "/Subtype /Form /BBox [0 0 1 1]")),
        (placed, stream(b"\xff" * 16, image)),
        (placed, stream(b"\xff" * 16, image.replace("DeviceGray", "Grey"))),
    ):
        assert (draw(contents, more=more) == 255).all()


def test_an_xfa_form_is_not_its_please_wait_page(draw):
    with pytest.raises(ValueError, match="XFA"):
        draw(catalog="/NeedsRendering true /AcroForm << /Fields [] /XFA 5 0 R >>", more=stream("<xdp/>"))
