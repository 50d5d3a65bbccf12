"""Whether to send a request again, and when. Pure."""

import math
from dataclasses import dataclass
from typing import Literal

from celeriac._client.errors import GatewayUnreachable
from celeriac.errors import CeleriacError, DeadlineUnreachable, Refused, RetryLater

_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 2.0


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    retry_s: float
    """For how long after its first failure a request is sent again."""
    until: float = math.inf
    """When the caller stops waiting, on the monotonic clock."""
    refusals: Literal["raise", "retry", "outwait"] = "retry"
    """`outwait` is for work that nobody is waiting on, to which a refusal is only back-pressure."""

    def outwaits(self, error: CeleriacError) -> bool:
        return self.refusals == "outwait" and isinstance(error, Refused)

    def pause_s(
        self, error: CeleriacError, failing_s: float, now: float, jitter: float
    ) -> float | None:
        """The pause before the next try, or None to give up. `jitter` is from 0 to 1."""
        if not isinstance(error, RetryLater | GatewayUnreachable):
            return None
        left_s = self.until - now
        if not self.outwaits(error):
            if isinstance(error, DeadlineUnreachable):
                return None
            if isinstance(error, Refused) and self.refusals == "raise":
                return None
            left_s = min(left_s, self.retry_s - failing_s)
        if error.retry_after_s >= left_s:
            return None
        # Pausing for as long as it has failed so far doubles the pause each time.
        back_off_s = min(max(failing_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        return min(max(error.retry_after_s, back_off_s) * (1 + jitter / 4), left_s)
