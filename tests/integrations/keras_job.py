"""Fits a small Keras model in several ways, and prints what Keras itself saw. A process has only one backend."""

import contextlib
import json
import sys

import keras
import numpy as np

import observer
from observer.integrations.keras import ObserverCallback

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(40, 4)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


class Batches(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.losses = []

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append(logs["loss"])


def build(learning_rate=0.05, **settings):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.Dropout(0.1), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(learning_rate), "mse", metrics=["mae", "binary_accuracy"], **settings)
    return model


def fit(model, *callbacks, **settings):
    usual = {"epochs": 3, "batch_size": 8, "validation_data": (X[:8], Y[:8]), "verbose": 0}
    return model.fit(X, Y, callbacks=list(callbacks), **{**usual, **settings}).history


def crash_in_epoch(number):
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: 1 / (epoch - number))


def interrupt(epoch, logs):
    raise KeyboardInterrupt


def reuse_callback(directory):
    """Return the run id after each use, and Keras's own figures."""
    callback, run_ids = ObserverCallback("reused"), {}
    first, second = build(), build(0.01)
    checkpoint = keras.callbacks.ModelCheckpoint(f"{directory}/best.keras", "val_mae", save_best_only=True, mode="max")
    fit(first, callback, checkpoint, epochs=2)
    callback.run.config["epochs"] = "set by the user"
    score = first.evaluate(X, Y, callbacks=[callback], verbose=0, return_dict=True)
    run_ids["first"] = callback.run.id

    fit(second, callback, initial_epoch=2, epochs=3)
    run_ids["other_model"] = callback.run.id
    second.save(f"{directory}/second.keras")
    reloaded = keras.saving.load_model(f"{directory}/second.keras")
    reloaded.optimizer.learning_rate = 0.5**7
    fit(reloaded, callback, initial_epoch=3, epochs=4, batch_size=10)
    run_ids["reloaded"] = callback.run.id

    with contextlib.suppress(KeyboardInterrupt):
        fit(first, callback, keras.callbacks.LambdaCallback(on_epoch_end=interrupt))
    run_ids["interrupted"] = callback.run.id
    return {"run_ids": run_ids, "checkpoint_best": float(checkpoint.best), "test_loss": score["loss"]}


def main(directory):
    seen, bare, batches = {}, build(), Batches()
    seen["bare_history"] = fit(bare, batches)
    seen["batches"] = batches.losses
    model = build()
    callback = ObserverCallback(id="plain", objective="val_loss", sampling=observer.Sampling(1))
    seen["history"] = fit(model, callback, keras.callbacks.ModelCheckpoint(f"{directory}/model.keras"))
    seen["same_weights"] = all(map(np.array_equal, bare.get_weights(), model.get_weights()))
    seen["keeps_async_dispatch"] = keras.callbacks.CallbackList([callback])._async_train

    seen["stopped"] = fit(
        build(0.0), ObserverCallback(id="stopped", objective=observer.Objective("val_loss", patience=2)), epochs=9
    )

    callback = ObserverCallback(id="continued")
    fit(model, callback, epochs=1)
    fit(model, callback, initial_epoch=1, epochs=2)

    backup, crashed = keras.callbacks.BackupAndRestore(f"{directory}/backup"), ObserverCallback(id="restored")
    with contextlib.suppress(ZeroDivisionError):
        fit(model, crashed, crash_in_epoch(1), backup)
    seen["after_crash"] = observer.Client().run("restored").status
    seen["restored"] = fit(model, ObserverCallback(id="restored"), backup)

    fit(build(steps_per_execution=2), ObserverCallback(id="fused", objective="val_binary_accuracy"), epochs=2)
    model = build()
    for epoch in range(2):
        stream, callback = ((X[:8], Y[:8]) for _ in range(3)), ObserverCallback(id="stream")
        model.fit(stream, initial_epoch=epoch, epochs=epoch + 1, callbacks=[callback], verbose=0, shuffle=False)
    crash_at_start = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: 1 / 0)
    for epoch, crash in enumerate([crash_in_epoch(0), crash_at_start]):
        # With a new optimizer too, the step at which the second epoch starts is unknown.
        stream, callbacks = ((X[:8], Y[:8]) for _ in range(3)), [ObserverCallback(id="recompiled"), crash]
        with contextlib.suppress(ZeroDivisionError):
            build().fit(stream, initial_epoch=epoch, epochs=epoch + 1, callbacks=callbacks, verbose=0, shuffle=False)
    callback = ObserverCallback(id="recompiled")
    model.evaluate(X, Y, callbacks=[callback], verbose=0)
    callback.run.close()
    seen |= reuse_callback(directory)
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1])
