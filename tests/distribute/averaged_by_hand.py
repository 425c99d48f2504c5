"""Stock models that NumPy averages: the reference for periodic averaging."""

import numpy as np
from keras import optimizers

from tests.distribute.reference import create, fit, mlp, regression

X, Y = regression(84)
BATCHES = [(X[i : i + 12], Y[i : i + 12]) for i in range(0, 84, 12)]
DILOCO = {"outer_learning_rate": 0.7, "outer_momentum": 0.9}


def with_momentum(**options):
    return mlp(optimizer=optimizers.SGD(0.05, momentum=0.8, **options))


def by_hand(build, workers, every, fits=1, state=True, warmup=0, rate=1.0, momentum=0.0):
    """Return the weights of `workers` stock models that are averaged every so many batches."""
    models = [create(build) for _ in range(workers)]
    velocity = [0.0] * len(models[0].trainable_weights)

    def mean(variables_of):
        for same in zip(*map(variables_of, models), strict=True):
            value = np.mean([variable.numpy() for variable in same], axis=0)
            for variable in same:
                variable.assign(value)

    def take_round(batches):
        start = [weight.numpy() for weight in models[0].trainable_weights]
        for x, y in batches:
            for model, rows in zip(models, np.array_split(np.arange(12), workers), strict=True):
                model.train_on_batch(x[rows], y[rows])
        mean(lambda model: model.weights + (model.optimizer.variables if state else []))
        for i, weight in enumerate(models[0].trainable_weights):
            change = weight.numpy() - start[i]
            velocity[i] = momentum * velocity[i] + change
            for model in models:
                model.trainable_weights[i].assign(
                    start[i] + rate * (change + momentum * velocity[i])
                )

    for model in models:
        for x, y in BATCHES[:warmup]:
            model.train_on_batch(x, y)
    for first in [warmup] + [0] * (fits - 1):
        for i in range(first, len(BATCHES), every):
            take_round(BATCHES[i : i + every])
    return models[0].get_weights()


def train(model, **options):
    return fit(model, X, Y, batch_size=12, epochs=1, **options)
