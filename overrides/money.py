"""Users see dollars. The code adds up micros, which are whole millionths of a dollar."""

from __future__ import annotations

from decimal import Decimal

from .errors import InputError, shown

MICROS = 10**6
CENT = MICROS // 100
#: The largest amount that is accepted. Sums of such amounts stay exact in JSON.
MAX_USD = 10**9


def to_micros(usd: object) -> int | None:
    """Return micros, rounded up, or `None` unless `usd` is a number from 0 to `MAX_USD`."""
    if type(usd) is int:
        return usd * MICROS if 0 <= usd <= MAX_USD else None
    if isinstance(usd, bool) or not isinstance(usd, int | float | Decimal):
        return None
    # A float is converted through its text, so that 0.1 is exactly a tenth.
    amount = Decimal(str(usd)) if isinstance(usd, float) else Decimal(usd)
    if not amount.is_finite() or not 0 <= amount <= MAX_USD:
        return None
    if amount and amount.adjusted() < -6:
        return 1
    numerator, denominator = amount.as_integer_ratio()
    return -(-numerator * MICROS // denominator)


def read_micros(usd: object) -> int | None:
    """Like `to_micros`, for Sume's replies, which also write amounts as text."""
    try:
        return to_micros(Decimal(usd) if isinstance(usd, str) else usd)
    except ArithmeticError:
        return None


def read_budget(usd: object) -> int:
    micros = to_micros(usd)
    if micros is None:
        raise InputError(
            f"A budget must be a number from 0 to {MAX_USD:,} dollars, not {shown(usd)}."
        )
    return micros


def round_up_to_cent(micros: int) -> int:
    """Round up, as Sume's bills do."""
    return -(-micros // CENT) * CENT


def to_usd(micros: int) -> Decimal:
    """Return dollars with as many places as they need, and at least two."""
    whole, part = divmod(micros, MICROS)
    return Decimal(f"{whole}.{f'{part:06}'.rstrip('0'):0<2}")
