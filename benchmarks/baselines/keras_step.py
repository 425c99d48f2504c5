"""One step of `fit`, under any strategy or none."""

import collections

import tensorflow as tf


def keras_step(model, batches):
    """Return a function that trains on the next batch, and returns its target tokens."""
    tokens = collections.deque()

    def note(x, y, weights):
        counting = tf.numpy_function(lambda w: tokens.append(w.sum()) or True, [weights], tf.bool)
        with tf.control_dependencies([counting]):
            return x, y, tf.identity(weights)

    batches = batches.map(note).prefetch(2)
    strategy = model.distribute_strategy
    if strategy.num_replicas_in_sync > 1 or "GPU" in strategy.extended.worker_devices[0]:
        batches = strategy.experimental_distribute_dataset(batches)
    iterator = iter(batches)
    model.make_train_function()

    def step():
        float(model.train_function(iterator)["loss"])  # Waits for the devices.
        return int(tokens.popleft())

    return step
