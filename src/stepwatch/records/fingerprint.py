"""What a few seeded steps computed, in a form that is small enough to send and exact enough to compare."""

import msgspec


class Sample(msgspec.Struct):
    """Elements of one tensor, from places that depend on its size alone."""

    values: bytes
    """The elements, as float32."""
    size: int


class Fingerprint(msgspec.Struct, kw_only=True):
    digest: str
    """A digest of every bit of the weights, buffers, losses and outputs."""
    batches: str
    """A digest of the batches."""
    draws_random_numbers: bool
    is_blank: bool = False
    """No weight moved, and nothing came out that could be compared."""
    losses: list[float | None] = []
    """The loss of each step; None if it was not finite."""
    gradients: list[Sample] = []
    """The first step's gradients. This and the next two lists have a sample for each trained tensor."""
    first_update: list[Sample] = []
    whole_update: list[Sample] = []
    buffers: list[Sample] = []
    outputs: list[Sample] = []
    start: list[Sample] = []
    """The trained tensors before the first step; in inference, all weights."""
    names: list[str] = []
    """Of the trained tensors."""
    gets_gradient: list[bool] = []
    """For each trained tensor, whether it had a gradient in any step."""
    frozen: list[str] = []
    """The names of the weights that no optimizer holds."""
    draws: list[str] = []
    """For each step, a digest of the random states once its forward pass is over."""
    dropout_rates: list[float] | None = None
    """Those that a check without dropout left out of its last step, in order. None where they cannot be seen."""
    rounding: float = 2**-23
    """The relative precision of the coarsest type behind the first loss, or of float32."""


def joined_fingerprint(ranks: list[Fingerprint]) -> Fingerprint | None:
    """One for a whole job. It has the first rank's losses, since each rank has a loss of its own for every step."""
    if len(ranks) < 2:
        return ranks[0] if ranks else None
    samples = ("gradients", "first_update", "whole_update", "buffers", "outputs", "start", "names", "gets_gradient")
    return msgspec.structs.replace(
        ranks[0],
        digest="".join(rank.digest for rank in ranks),
        batches="".join(rank.batches for rank in ranks),
        draws=["".join(step) for step in zip(*(rank.draws for rank in ranks), strict=False)],
        is_blank=all(rank.is_blank for rank in ranks),
        **{name: [sample for rank in ranks for sample in getattr(rank, name)] for name in samples},
    )
