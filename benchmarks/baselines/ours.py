"""`transformer_bench` in tfmgpu, with its defaults and its own input pipeline."""

from keras_step import keras_step
from timing import Job

import tfmgpu


def main():
    job = Job()
    tfmgpu.configure_devices(cpu_devices=None if job.on_gpus else job.devices)
    problem = tfmgpu.registry.problem("translate")
    hparams = tfmgpu.registry.hparams("transformer_bench")
    hparams.batch_size = job.batch_size
    with tfmgpu.MirroredStrategy(job.devices).scope():
        model = tfmgpu.build_model("transformer", problem, hparams, job.data_dir)
        batches = problem.dataset("train", job.data_dir, hparams)
    batches = batches.take(6).cache().repeat() if job.replays else batches
    job.serve(keras_step(model, batches))


if __name__ == "__main__":
    main()
