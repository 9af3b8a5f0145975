"""What is known of a model only from declaring its weights and tracing its parts."""

from collections.abc import Sequence
from typing import NamedTuple


class Measures(NamedTuple):
    """The defaults are those of a stock model that was not traced."""

    further_weights: int = 0  # These two are what the model has beyond the stock one. Either may be negative.
    further_flops: int = 0
    unsplit_weights: int = 0  # Those of the further weights that FSDP does not split.
    uncounted: str | None = None  # If the FLOPs are only a guess from the weights, this says why.
    saved: Sequence[float] = (1.0, 1.0, 1.0)  # These two are `Architecture.own_saved` and `own_working`.
    working: float = 0.0
    weights: Sequence[tuple[str, str, int]] = ()  # Each weight's name, role and number of elements.
    unused: Sequence[str] = ()  # The weights that are never read.
    kinds: str = ""  # A digest of each part's classes, and of the names and shapes of its weights.
    digest: str = ""  # A digest of what each part computes.
    averages_tokens: bool = False  # Whether a part reports a mean over tokens, from which padding is left out.
    problem: str | None = None  # Why the model cannot be trained.
    earlier_fault: str | None = None  # What release 9edbce0 got wrong in a run of this model.
    matrices: Sequence[tuple[str, int, int, int]] = ()  # Each is a `NamedMatrix`.
