"""What a run counts over all of its steps. Checkpoints hold the counts, so that a resume changes none."""

from dataclasses import dataclass, field

from steps.config.resolved_run import UpdateRule
from steps.formats.skipped_steps import MOST_SKIPPED_IN_A_ROW, most_skipped_steps


@dataclass
class Tallies:
    padding: int = 0  # The places in sequences that held no token. Only this count includes inherited steps.
    skipped: int = 0  # The steps that overflowed or were outliers.
    skipped_in_a_row: int = 0
    without_gradient: int = 0  # The steps whose gradient was zero.
    hardware: list[str] = field(default_factory=list)  # Each kind on which a step was trained.

    def add_step(self, grad_norm: float, hardware: str, *, is_skipped: bool, has_signal: bool) -> None:
        """A step on samples whose rewards are all equal has no signal, and rightly no gradient."""
        if hardware not in self.hardware:
            self.hardware.append(hardware)
        self.skipped += is_skipped
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if is_skipped else 0
        self.without_gradient += grad_norm == 0 and has_signal

    def why_untrained(self, rule: UpdateRule) -> str | None:
        """Return the reason and the remedy, if so many steps did nothing that the run cannot count as trained."""
        steps, scale = rule.length.own_steps, rule.loss_scale
        remedy = "use bfloat16, or lower the learning rate"
        if scale != "dynamic":
            remedy = 'lower loss_scale, or set it to "dynamic"'
        fault, expects_some = "overflowed", scale == "dynamic" or bool(rule.optimizer.skip_outliers)
        if rule.optimizer.skip_outliers:
            fault = "were outliers" if scale is None else "overflowed or were outliers"
            remedy = "lower the learning rate, or raise the sigmas of skip_outliers"
        if self.skipped_in_a_row > MOST_SKIPPED_IN_A_ROW:
            return f"more than {MOST_SKIPPED_IN_A_ROW} steps in a row {fault} and were skipped; {remedy}"
        if self.skipped > (most := most_skipped_steps(steps, expects_some=expects_some)):
            return f"{self.skipped:,} of its {steps:,} steps {fault}, and at most {most:,} may be skipped; {remedy}"
        if self.without_gradient and self.skipped + self.without_gradient == steps:
            return "no step had a gradient other than zero; with float16, raise loss_scale"
        return None
