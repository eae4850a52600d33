"""`kvquant tune`, and the files that it keeps. Without a GPU it runs in the interpreter."""

import json
from unittest import mock

import pytest
import torch
from harness import DEVICE, checked_step, make_cache, qkv
from model_configs import config
from typer.testing import CliRunner

from kvquant.cli.app import app
from kvquant.format.layout import record_layout
from kvquant.kernels import settings
from kvquant.kernels.settings import LayerKind
from kvquant.kernels.triton import compiled, devices, tuned
from kvquant.measure import tuning
from kvquant.measure.tuning import Trial

KIND = LayerKind(record_layout(32, "int4", "int4"), 1, 4, 2)


@pytest.fixture
def card():
    yield devices.card_of(torch.empty(0, device=DEVICE).device)
    tuned.forget()


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def launched_settings():
    cache = make_cache("triton", "int4", heads=1, dim=32)
    with mock.patch.object(compiled, "run", wraps=compiled.run) as run:
        checked_step(cache, {cache.add_sequence(): 1}, *qkv(cache, 1, group=4))
    return run.call_args_list[0].args[0].spec.tile


@pytest.mark.slow
def test_caches_use_what_the_command_found(card, tmp_path, monkeypatch):
    usual = settings.defaults(KIND, card)
    assert launched_settings() == usual.narrow
    monkeypatch.setattr(tuning, "winner", lambda trials: [x for x in trials if not x.fault][-1])
    (tmp_path / "config.json").write_text(json.dumps(config("llama", 1, 4, 1, 128)))
    result = CliRunner().invoke(app, ["tune", str(tmp_path), "--format", "int4", "--json"], catch_exceptions=False)
    (layer,) = json.loads(result.stdout)["layers"]
    assert {trial["field"] for trial in layer["trials"]} == set(usual._fields)
    assert [trial for trial in layer["trials"] if trial["fault"] or not trial["microseconds"] > 0] == []
    assert layer["file"] == str(tuned.path_for(KIND, card))
    assert launched_settings() == settings.alternatives(KIND, card)["narrow"][-1] != usual.narrow


def test_a_setting_with_a_wrong_result_is_not_timed(card, monkeypatch):
    real = tuning._Step.first_sequence

    def spoiled(step, backend, chosen, batch):
        return real(step, backend, chosen, batch) * (1.1 if chosen and chosen.narrow.stages == 3 else 1)

    monkeypatch.setattr(tuning._Step, "first_sequence", spoiled)
    monkeypatch.setattr(tuning, "_shapes", lambda *args: {"narrow": tuning.Shape(1, 100, 1)})
    best, trials = tuning.tune(KIND, torch.bfloat16, torch.empty(0, device=DEVICE).device)
    assert best.narrow.stages != 3
    assert all(("away from the reference's" in (x.fault or "")) == (x.setting.stages == 3) for x in trials)


def test_the_default_stays_unless_another_is_clearly_faster():
    def winner(*times):
        return tuning.winner([Trial("few", i, x, None if x else "it is wrong") for i, x in enumerate(times)]).setting

    assert (winner(100, 99, 101), winner(100, 97, 96), winner(None, 200)) == (0, 2, 1)
    with pytest.raises(ValueError, match=r"no setting of the few kernel works.*it is wrong"):
        winner(None, None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:30], "JSONDecodeError"),
        (lambda text: "[]", "TypeError"),
        (lambda text: text.replace('"kernels": "', '"kernels": "0'), "another release"),
        (lambda text: text.replace("[[8,", "[[7,"), "not among the settings"),
        (lambda text: text.replace("[[8,", "[[8.0,"), "not among the settings"),
    ],
)
def test_a_stale_or_damaged_file_is_named_and_ignored(card, change, cause):
    usual = settings.defaults(KIND, card)
    path = tuned.save(KIND, card, usual._replace(narrow=settings.alternatives(KIND, card)["narrow"][-1]))
    path.write_text(change(path.read_text()))
    with pytest.warns(UserWarning, match=f"{path.name} are ignored.*{cause}"):
        assert tuned.settings_for(KIND, card) == usual


def test_a_file_that_an_editor_saved_still_counts_and_another_card_has_its_own(card):
    usual = settings.defaults(KIND, card)
    path = tuned.save(KIND, card, usual)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert tuned.load(KIND, card) == usual
    assert tuned.load(KIND, card._replace(name="another card")) is None
