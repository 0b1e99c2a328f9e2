"""Which batch size to try after one that ran out of memory."""


def next_smaller(batch_size: int) -> int | None:
    """The next lower of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, as timm's script steps down."""
    if batch_size <= 1:
        return None
    power = 1 << ((batch_size - 1).bit_length() - 1)
    half_step = power + power // 2
    return half_step if half_step < batch_size else power
