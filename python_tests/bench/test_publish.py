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


def test_the_chart_leaves_out_a_row_whose_answers_differ():
    figures = publish.stored()
    for row in figures["models"]["rows"]:
        row["same answer"] = row["model"] == "DETR-R50"
    figures["falcon"]["rows"][0]["same answer"] = False
    whole, networks = chart.bars(figures).values()
    assert [label for label, *_ in whole] == ["DETR-R50 / transformers"]
    assert {dtype for _, dtype, _ in networks} == {"float32"}
