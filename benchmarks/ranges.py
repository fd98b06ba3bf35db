"""The search range of a hyperparameter."""

from typing import Literal, NamedTuple

SCALES = ("linear", "log", "decay")


class Range(NamedTuple):
    """The interval and the scale on which one hyperparameter is searched.

    Attributes:
        low: The lower bound.
        high: The upper bound.
        scale: `"linear"`, `"log"`, or `"decay"`, which is logarithmic in `1 - value`.
        default: The value that is used during the base optimizer's learning-rate sweep.
            `None` means the midpoint on `scale`.
    """

    low: float
    high: float
    scale: Literal["linear", "log", "decay"] = "log"
    default: float | None = None

    def interpolate(self, quantile: float) -> float:
        """Maps [0, 1] onto the range: increasing on a log scale, else decreasing."""
        if self.scale == "linear":
            return self.high - quantile * (self.high - self.low)
        if self.scale == "decay":
            return 1 - Range(1 - self.high, 1 - self.low).interpolate(quantile)
        return self.low * (self.high / self.low) ** quantile

    def get_default(self) -> float:
        """Returns `default`, or the midpoint if that is `None`."""
        return self.interpolate(0.5) if self.default is None else self.default

    def expand(self, at_start: bool, at_end: bool) -> "Range":
        """Extends the bounds at quantile 0 (`at_start`) and 1 (`at_end`) tenfold.

        A linear range is never extended, and a decay never falls below 0.
        """
        if self.scale == "linear":
            return self
        if self.scale == "decay":
            low = max(0.0, 1 - 10 * (1 - self.low)) if at_end else self.low
            high = 1 - (1 - self.high) / 10 if at_start else self.high
        else:
            low = self.low / 10 if at_start else self.low
            high = self.high * 10 if at_end else self.high
        return self._replace(low=low, high=high)
