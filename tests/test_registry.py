import configparser
import subprocess
import sys
from pathlib import Path

import pytest

import tfmgpu
from tfmgpu import registry

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("python_name", "name"),
    [
        ("TranslateEndeWmt32k", "translate_ende_wmt32k"),
        ("LSTMSeq2seqAttention", "lstm_seq2seq_attention"),
        ("Text2TextProblem", "text2_text_problem"),
        ("MyProblemV2", "my_problem_v2"),
        ("TranslateEndeWMT32K", "translate_ende_wm_t32_k"),
    ],
)
def test_default_names_are_tensor2tensors(python_name, name):
    assert registry.default_name(python_name) == name


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(tfmgpu.Error, match="Did you mean transformer_tiny"):
        registry.hparams("transformer_tyni")


def test_a_name_can_be_redefined_but_not_taken():
    for size in (1, 2):  # As when a notebook's cell runs again.

        @tfmgpu.register_hparams("test_redefined")
        def mine(size=size):
            return tfmgpu.HParams(size=size)

    assert registry.hparams("test_redefined").size == 2
    with pytest.raises(tfmgpu.Error, match="taken by tfmgpu.models"):
        tfmgpu.register_hparams("transformer_base")(mine)


def test_an_hparams_function_must_return_its_set():
    tfmgpu.register_hparams("test_forgetful")(lambda: None)
    with pytest.raises(tfmgpu.Error, match="return its HParams"):
        registry.hparams("test_forgetful")


def test_a_plain_folder_is_imported_file_by_file(tmp_path):
    (tmp_path / "loose_sets.py").write_text(
        "import tfmgpu\n@tfmgpu.register_hparams\ndef test_loose(): return tfmgpu.HParams(a=3)\n"
    )
    registry.import_usr_dir(tmp_path)
    assert registry.hparams("test_loose").a == 3
    assert str(tmp_path) not in sys.path


@pytest.mark.parametrize(
    ("file", "code", "message"),
    [
        ("broken_code.py", "\nundefined\n", r"broken_code.py, line 2.*NameError"),
        ("broken_syntax.py", "def", "SyntaxError"),
        ("json.py", "", "would hide the module 'json'"),
        ("notes.txt", "", "no .py files"),
    ],
)
def test_a_bad_usr_dir_is_explained(tmp_path, file, code, message):
    (tmp_path / file).write_text(code)
    with pytest.raises(tfmgpu.Error, match=message):
        registry.import_usr_dir(tmp_path)


@pytest.mark.slow
def test_other_packages_register_through_the_entry_point(tmp_path):
    info = tmp_path / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tfmgpu.problems]\ngood = plugin\nbad = absent\n")
    (tmp_path / "plugin.py").write_text(
        "import tfmgpu\n@tfmgpu.register_problem\nclass Plugged(tfmgpu.Problem): pass\n"
    )
    script = "import tfmgpu; print(*tfmgpu.registry.list_problems())"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert {"plugged", "translate"} <= set(done.stdout.split())
    assert "absent could not be loaded" in done.stderr


def test_every_public_name_resolves():
    assert all(getattr(tfmgpu, name) for name in tfmgpu.__all__)


def test_a_wheel_would_hold_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = {file.parent.relative_to(ROOT) for file in (ROOT / "tfmgpu").rglob("*.py")}
    on_disk = {".".join(folder.parts) for folder in folders} | {"tfmgpu_problems"}
    assert set(setup["options"]["packages"].split()) == on_disk
