"""Which steps are measured. Pure: every draw is a hash of the seed and a step number."""

import math
from hashlib import blake2b
from typing import Literal, NamedTuple

import msgspec

from observer.limits import MAX_STEP, check_integer, check_name

StepKind = Literal["none", "net", "operator"]


class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Fixed sample rates. A rate n is odds of 1 in n, not every nth step.

    After `skip_iters` iterations, steps are sampled at 1 in `init_rate`. Each such sample is followed by
    `followup_count` samples at 1 in `followup_rate`. A sampled step times operators at 1 in `operator_ratio`, and
    otherwise the whole step. An `init_rate` or `operator_ratio` of 0 means never.
    """

    init_rate: int
    followup_rate: int | None = None
    followup_count: int = 0
    operator_ratio: int = 0
    skip_iters: int = 0
    seed: int | str | None = None

    def __post_init__(self) -> None:
        assign = msgspec.structs.force_setattr
        if self.followup_rate is None:
            assign(self, "followup_rate", self.init_rate)
        for field in ("init_rate", "followup_rate", "followup_count", "operator_ratio", "skip_iters"):
            assign(self, field, check_integer(getattr(self, field), field, 0))
        if isinstance(self.seed, str):
            assign(self, "seed", check_name(self.seed, "seed"))
        elif self.seed is not None:
            assign(self, "seed", check_integer(self.seed, "seed", 0, 2**64 - 1))
        followup_rate = self.followup_rate or 0
        if followup_rate > self.init_rate:
            raise ValueError(f"followup_rate ({followup_rate}) must not exceed init_rate ({self.init_rate})")
        if followup_rate < 1 <= self.init_rate:
            raise ValueError("followup_rate must be at least 1 while init_rate is above 0")


class Plan(NamedTuple):
    """The next step to measure, and the odds (1 in so many) that it was drawn at."""

    step: int
    kind: StepKind
    odds: float


NEVER = Plan(MAX_STEP + 1, "none", 0.0)


class Draws:
    """Uniform numbers in (0, 1) that every process with the same seed agrees on."""

    def __init__(self, seed: int | str, purpose: str) -> None:
        self._prefix = blake2b(f"{purpose}:{seed}".encode(errors="replace"), digest_size=8)

    def at(self, position: int) -> float:
        digest = self._prefix.copy()
        digest.update(position.to_bytes(16, "little", signed=True))
        return ((int.from_bytes(digest.digest(), "little") >> 12) + 0.5) / 2**52


class FixedSampler:
    """Follows a `Sampling` exactly. It draws the gap to the next sample, so unsampled steps cost no draw."""

    def __init__(self, sampling: Sampling, default_seed: str, skip: int) -> None:
        seed = default_seed if sampling.seed is None else sampling.seed
        self._sampling = sampling
        self._gaps = Draws(seed, "gap")
        self._operators = Draws(seed, "operator")
        self._skip = skip
        self._followups_left = 0

    def plan(self, first_step: int) -> Plan:
        """Choose the next sample at or after `first_step`. Call it once at the start and once after each sample."""
        sampling = self._sampling
        if sampling.init_rate == 0:
            return NEVER
        if self._followups_left:
            self._followups_left -= 1
            rate = sampling.followup_rate or sampling.init_rate
        else:
            self._followups_left = sampling.followup_count
            rate = sampling.init_rate
        step, self._skip = first_step + self._skip, 0
        if rate > 1:
            step += int(math.log(self._gaps.at(step)) / math.log1p(-1 / rate))
        ratio = sampling.operator_ratio
        return Plan(step, "operator" if ratio and self._operators.at(step) * ratio < 1 else "net", rate)
