"""Solar's skip connections, which save the residual before one layer and blend it in later."""

from torch import Tensor

from hfaccel.models.solar.modeling import Skips

NUM_SLOTS = 2


def apply_skips(skips: Skips, hidden_states: Tensor, saved: dict[int, Tensor]) -> None:
    """Update the residual, and the copies that are `saved` by slot."""
    if skips.saved:
        saved |= dict.fromkeys(skips.saved, hidden_states.clone())
    for slot in skips.blended:
        hidden_states.lerp_(saved[slot], skips.saved_weight)
