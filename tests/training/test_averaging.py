import shutil

import numpy as np
import pytest

import tfmgpu
from tfmgpu.cli import main


def weights(run, checkpoint=None):
    return tfmgpu.load(run, checkpoint, devices=1).model.get_weights()


@pytest.mark.slow
def test_the_mean_becomes_the_model_and_outlives_the_same_command(translator, tmp_path, capsys):
    run = shutil.copytree(translator, tmp_path / "run")
    assert main(["average", f"--output_dir={run}", "--last=3"]) == 0
    assert "160, 180, 200" in capsys.readouterr().out
    found = tfmgpu.train(output_dir=run, cpu_devices=1).model.get_weights()
    each = [weights(translator, step) for step in (160, 180, 200)]
    for mean, *parts in zip(found, *each, strict=True):
        np.testing.assert_allclose(mean, np.mean(parts, axis=0), atol=1e-6)
    np.testing.assert_array_equal(weights(run, "best")[0], weights(translator)[0])


def test_more_checkpoints_than_were_kept_are_refused(translator):
    with pytest.raises(tfmgpu.Error, match="--keep_checkpoints=6"):
        tfmgpu.average(translator, 6)


def test_tensor2tensors_checkpoints_are_refused_and_left_alone(tmp_path):
    (tmp_path / "model.ckpt-1000.index").write_text("theirs")
    for action in (tfmgpu.load, lambda path: tfmgpu.train(output_dir=path, cpu_devices=1)):
        with pytest.raises(tfmgpu.Error, match="TF1 checkpoints"):
            action(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["model.ckpt-1000.index"]
