"""The true mean loss where a trainer leaves out batches that are NaN or infinite.

Hugging Face substitutes a fraction of the running sum for such a batch. Its logged mean is then too low, down to 0.
"""

import math


class LossWindow:
    """The batches since the trainer last logged their mean. Each loss is the batch's share of its optimizer step's."""

    _last_point: tuple[int, float]
    _first_non_finite: tuple[int, float] | None

    def __init__(self) -> None:
        self._reset()

    def add_batch(self, loss: float, step: int) -> None:
        self._step_count += step != self._last_point[0]
        self._batch_count += 1
        self._last_point = step, loss
        if math.isfinite(loss):
            self._finite_count += 1
            self._finite_sum += loss
        elif self._first_non_finite is None:
            self._first_non_finite = step, loss

    def take_points(self) -> list[tuple[int, float]]:
        """End the window. Return the steps and values to record in place of the trainer's mean; none if that is right.

        A loss that is finite again gives its first non-finite value, and the mean of the finite batches.
        """
        points = []
        if self._first_non_finite is not None:
            step, last_loss = self._last_point
            if math.isfinite(last_loss):
                mean = self._finite_sum / self._finite_count * self._batch_count / self._step_count
                points = [self._first_non_finite, (step, mean)]
            else:
                points = [self._last_point]
        self._reset()
        return points

    def _reset(self) -> None:
        self._step_count = self._batch_count = self._finite_count = 0
        self._finite_sum = 0.0
        self._last_point = -1, 0.0
        self._first_non_finite = None
