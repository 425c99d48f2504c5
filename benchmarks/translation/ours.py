"""`transformer_bench` in tfmgpu, with its defaults and its own input pipeline."""

from timing import Job

import tfmgpu


def main():
    job = Job()
    tfmgpu.configure_devices(cpu_devices=job.devices)
    problem = tfmgpu.registry.problem("translate")
    hparams = tfmgpu.registry.hparams("transformer_bench")
    hparams.batch_size //= job.devices
    with tfmgpu.MirroredStrategy().scope():
        model = tfmgpu.build_model("transformer", problem, hparams, job.data_dir)
        batches = iter(problem.dataset("train", job.data_dir, hparams))

    def step():
        x, y, weights = next(batches)
        model.train_on_batch(x, y, weights)
        return int(weights.numpy().sum())

    job.serve(step)


if __name__ == "__main__":
    main()
