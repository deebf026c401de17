"""The contract's limits, as Rust sends them. `src/plan/inquiry.rs` explains each."""

from dataclasses import dataclass

from .shares import Share


@dataclass(frozen=True)
class ChoiceLimits:
    """`src/plan/reference.rs` explains them."""

    near_tie: float
    tie_roundings: float
    least_scores: int
    replay_reach: float


@dataclass
class NoiseModel:
    most_elements: int
    enough_channels: int
    doubting_rows: int
    chance_cosine: float
    few_rows: int
    least_noise: float


@dataclass
class ProbeSchedule:
    stages_per_run: int
    small_stage: int
    spare_runs: int
    stands_out: float


@dataclass
class EndToEndLimits:
    gain: float
    least_gain: float
    least_floors: float
    noise_passes: int
    later_noise_passes: int
    exact_runs: int


@dataclass
class CauseLimits:
    unexplained: float
    standard_errors: float
    habits_half: float
    habits_f32: float
    honest_half: float
    honest_f32: float
    same_floors: float
    same_sine: float


@dataclass
class Limits:
    standard_errors: float
    misfit: float
    least_share: float
    suspicion: float
    least_gain_half: float
    least_gain_f32: float
    least_floors: float
    row_scatter: float
    stated_gain: float
    replay_drift: float
    clear_of_rounding: float
    lone_row: float
    schedule: ProbeSchedule
    noise: NoiseModel
    end_to_end: EndToEndLimits
    causes: CauseLimits

    def shows(self, share: Share) -> bool:
        """The baseline is honest, so what it shares with the port is no fault."""
        readings = share, share.beyond_the_baseline
        least = max(self.least_share, self.standard_errors * share.standard_error)
        return any(map(self.fits, readings)) and all(one.value >= least for one in readings)

    def fits(self, share: Share) -> bool:
        return abs(share.value - 1) <= self.misfit

    def suspects(self, share: Share, least: float) -> bool:
        """Whether a first look is worth the exact test, for which the share must reach `least`."""
        return abs(share.value) >= self.suspicion * max(least, self.standard_errors * share.standard_error)

    def rules_out(self, share: Share) -> bool:
        return share.value <= self.misfit and 1 - share.value >= self.standard_errors * share.standard_error

    def rules_out_gain(self, share: Share, gain: float) -> bool:
        """Too large and too small alike."""
        return all(self.rules_out(share.stretched(signed)) for signed in (gain, -gain))
