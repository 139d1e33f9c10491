"""Error slices over a run's latest windows."""

from observer.results.slices import Slices
from observer.slices import SAMPLE_KIND
from observer.stats import SliceWindow, find_slices
from observer.stats.slices import is_intact
from observer_server.store.reader import EVERYTHING, RunReader, Window
from observer_server.store.samples import latest_samples, load_samples

DEFAULT_WINDOWS = 128


def read_slices(
    reader: RunReader,
    window: Window = EVERYTHING,
    max_windows: int = DEFAULT_WINDOWS,
    *,
    rank: int | None = None,
    marker: int | None = None,
) -> Slices:
    infos = latest_samples(reader, SAMPLE_KIND, window, max_windows, rank=rank, marker=marker)
    loaded = list(load_samples(reader, SAMPLE_KIND, infos, SliceWindow))
    try:
        found = find_slices(one.body for one in loaded)
    except ValueError:
        # Checking each window first would unpack them all twice.
        loaded = [one for one in loaded if is_intact(one.body)]
        found = find_slices(one.body for one in loaded)
    if not loaded:
        return Slices([], 0, None, None)
    return Slices(found, len(loaded), loaded[0].info.step, loaded[-1].info.step)
