from python_tests import gpu_check
from python_tests.gpu_check import Stage


def test_it_goes_on_past_failures_and_ends_with_a_table(tmp_path, capsys):
    stages = {
        "first": Stage(9, {"a.log": "echo wrong; exit 3", "b.log": "no-such-program"}),
        "second": Stage(1, {"c.log": "sleep 999; echo late", "d.json": "echo {}"}, together=False),
        "third": Stage(9, {"e.json": "echo {}; echo a warning >&2"}),
    }
    (tmp_path / "d.json").write_text("stale")
    assert not gpu_check.check(stages, tmp_path, 20)
    rows = capsys.readouterr().out.splitlines()[-5:]
    assert [row.split()[2] for row in rows] == ["FAILED", "FAILED", "OUT", "OUT", "passed"]
    assert rows[0].endswith("wrong") and "not found" in rows[1] and rows[3].endswith("not started")
    assert {path.name: path.read_text() for path in tmp_path.glob("*.json")} == {"e.json": "{}\n"}
    assert gpu_check.check({"third": stages["third"]}, tmp_path, 20)


def test_it_lists_every_file_whose_tests_take_a_gpu(request):
    emulated = {
        item.path.relative_to(gpu_check.ROOT / "python_tests").with_suffix("").as_posix()
        for item in request.session.items
        if "emulated_sm75" in item.name and item.path.parent.name != "emulator"
    }
    assert emulated <= set(gpu_check.TESTS)
    assert all((gpu_check.ROOT / f"python_tests/{name}.py").exists() for name in gpu_check.TESTS)
