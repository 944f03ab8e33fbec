import pytest

from visionkern.apps.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch, photos):
    """Runs a command in a folder that holds cat.png, and returns its status, stdout and lines of stderr."""
    monkeypatch.chdir(tmp_path)
    photos[1].save("cat.png")

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return status, out, err.splitlines()

    return run
