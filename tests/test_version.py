"""The `--version` option."""

from importlib import metadata

import pytest

from rf_prompt_cli import main


@pytest.mark.parametrize(("option", "expected"), [("--version", "rf-prompt unknown"), ("--help", "usage: rf-prompt")])
def test_option_works_without_package_metadata(monkeypatch, capsys, option, expected):
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    with pytest.raises(SystemExit, match="0"):
        main([option])
    assert capsys.readouterr().out.startswith(expected)
