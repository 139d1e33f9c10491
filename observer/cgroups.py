"""The memory limit that a container or a scheduler has set on this process's cgroup."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class MemoryUsage(NamedTuple):
    used_bytes: int
    """Of all processes that share the limit, without the page cache that the kernel can reclaim."""
    limit_bytes: int


def find_memory_cgroups(proc_directory: Path = Path("/proc/self")) -> list[Path]:
    """Return the directories of this process's memory cgroup and its visible ancestors, the outermost first."""
    try:
        memberships, mounts = (
            (proc_directory / name).read_text(errors="surrogateescape").splitlines() for name in ("cgroup", "mountinfo")
        )
        paths = {
            name: path for _, names, path in (line.split(":", 2) for line in memberships) for name in names.split(",")
        }
        # Where both versions are mounted, the memory controller belongs to v1 if v1 lists it. v2 lists no controller.
        is_v1 = "memory" in paths
        cgroup = PurePosixPath(paths["memory" if is_v1 else ""])
        # A later mount covers an earlier one.
        for root, mount_point in reversed(list(_parse_cgroup_mounts(mounts, is_v1))):
            if cgroup.is_relative_to(root) and ".." not in (parts := cgroup.relative_to(root).parts):
                return [Path(mount_point, *parts[:depth]) for depth in range(len(parts) + 1)]
    except (OSError, KeyError, ValueError):
        pass
    return []


def _parse_cgroup_mounts(mountinfo_lines: list[str], is_v1: bool) -> Iterator[tuple[str, str]]:
    """Yield the cgroup at the root of each mount of the memory hierarchy, and the mount point."""
    for line in mountinfo_lines:
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if (kind == "cgroup" and "memory" in options.split(",")) if is_v1 else kind == "cgroup2":
            root, mount_point = mount.split(" ")[3:5]
            yield _unescape_path(root), _unescape_path(mount_point)


def _unescape_path(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def read_memory_usage(cgroups: list[Path], host_bytes: int) -> MemoryUsage | None:
    """Read the outermost of `cgroups` that has the lowest limit. None if no limit is below `host_bytes`."""
    usage = None
    for directory in cgroups:
        # The root of v2 has no such files, and its children have "max" for no limit.
        with contextlib.suppress(OSError, KeyError, ValueError):
            candidate = _read_cgroup(directory)
            if 0 < candidate.limit_bytes < (usage.limit_bytes if usage else host_bytes):
                usage = candidate
    return usage


def _read_cgroup(directory: Path) -> MemoryUsage:
    statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    # In v1, this limit includes those of ancestors that a container cannot see.
    if limit := statistics.get("hierarchical_memory_limit"):
        usage_file, prefix = "memory.usage_in_bytes", "total_"
    else:
        limit, usage_file, prefix = (directory / "memory.max").read_text(), "memory.current", ""
    cache_bytes = int(statistics[f"{prefix}active_file"]) + int(statistics[f"{prefix}inactive_file"])
    return MemoryUsage(max(0, int((directory / usage_file).read_text()) - cache_bytes), int(limit))
