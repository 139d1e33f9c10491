"""`Run.steps`."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import cast

from observer.stepping import Stepper


class Steps[T]:
    """An iterable that opens one step for each item. It can be iterated as often as what it wraps."""

    def __init__(
        self, run: object, stepper: Stepper, iterable: Iterable[T], items: float | Callable[[T], float] | None = None
    ) -> None:
        self._run = run  # A run is closed once nothing refers to it.
        self._stepper, self._iterable, self._items = stepper, iterable, items

    def __len__(self) -> int:
        return len(cast(Sized, self._iterable))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[T]:
        stepper, items = self._stepper, self._items
        step = None
        try:
            stepper.start_input_wait()
            for item in self._iterable:
                stepper.next_items = items(item) if callable(items) else items
                step = stepper.__enter__()
                yield item
                # Holding the batch while the next one loads would keep two in memory.
                del item
                if stepper.current is step:
                    stepper.__exit__(None, None, None)
                stepper.start_input_wait()
        finally:
            # A generator may be finalised long after a `break`, when the open step is someone else's.
            if stepper.current is step or stepper.current is None:
                stepper.end_open_step()
