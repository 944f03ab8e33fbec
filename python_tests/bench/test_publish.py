from benchmarks import chart, publish


def test_the_pages_and_the_chart_show_the_stored_figures():
    figures = publish.stored()
    pages = [page.read_text("utf-8") for page in publish.PAGES]
    assert [publish.filled(page, figures) for page in pages] == pages
    assert all(f"<!-- {name} -->" in "".join(pages) for name in figures)
    assert (publish.DOCS / "speed.svg").read_text("utf-8") == chart.drawn(figures)


def test_a_table_has_every_column_in_its_own_form():
    rows = [{"op": "a", "ms": 1234.5, "ratio ×": 1.234}, {"op": "b", "share %": 0.756, "same": True}]
    assert publish.markdown(rows).splitlines()[::2] == [
        "| op | ms | ratio | share | same |",
        "| a | 1234 | 1.23× |  |  |",
    ]
    assert publish.markdown(rows).endswith("| b |  |  | 76% | yes |\n")
