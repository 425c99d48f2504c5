"""A fourth task, registered from outside the package through public names."""

import io
import json
import subprocess
from pathlib import Path

import pytest

import tfmgpu
from tests.cluster.workers import environment, python
from tfmgpu.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "my_task"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tfmgpu.train(
        usr_dir=EXAMPLE,
        problem="straight_line",
        train_steps=40,
        eval_every=20,
        cpu_devices=2,
        output_dir=tmp_path_factory.mktemp("line"),
    )


def test_it_is_trained_and_evaluated(run):
    assert run.predict([0.25, 3]) == pytest.approx([1.5, 7], abs=1e-3)
    assert run.evaluate() == pytest.approx({"loss": 0, "error": 0}, abs=1e-3)
    assert [line["examples"] for line in run.metrics if line["split"] == "train"] == [40 * 2 * 32]


def test_the_report_has_its_score_and_its_section(run):
    page = tfmgpu.report(run.output_dir).read_text()
    assert "Dev mean error" in page and "<h2>The fitted line, on dev data at step 40" in page
    assert "<tr><td>1</td><td>3.00</td></tr>" in page


def test_the_commands_work_without_code_of_its_own(run, monkeypatch, capsys):
    flags = [f"--output_dir={run.output_dir}", "--cpu_devices=1"]
    assert main(["evaluate", *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["error"] < 1e-3
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"0\n2\n")))
    assert main(["predict", *flags]) == 0
    assert list(map(float, capsys.readouterr().out.split())) == pytest.approx([1, 5], abs=1e-3)
    assert main(["predict", *flags, "--decode_hparams=beam_size=2"]) == 2


def test_an_export_says_what_the_task_lacks(run, tmp_path):
    with pytest.raises(tfmgpu.Error, match="numbers has no serving_function"):
        tfmgpu.export(run.output_dir, tmp_path)


def test_a_built_in_task_cannot_be_replaced():
    with pytest.raises(tfmgpu.Error, match="'text' is taken"):
        tfmgpu.register_task("text")(type("Mine", (tfmgpu.Task,), {}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report", "evaluate", "train"])
def test_another_process_finds_it_through_usr_dir(run, name):
    def status(*flags):
        words = python("tfmgpu", name, f"--output_dir={run.output_dir}", *flags)
        result = subprocess.run(words, env=environment(), capture_output=True, text=True)
        return result.returncode, "--usr_dir" in result.stderr

    assert status() == (2, True)
    assert status(f"--usr_dir={EXAMPLE}") == (0, False)
