"""Settle what must not reach a stage."""

from __future__ import annotations

from shunter.brokers.admission import EXPIRED, death_by, misfits
from shunter.brokers.registry import Brokers
from shunter.config.model import Channel
from shunter.message import Delivery
from shunter.outcomes import Outcome, Settlement, add, owed


def screen(
    brokers: Brokers, channel: Channel, batch: list[Delivery], settlement: Settlement
) -> list[Delivery]:
    """Add the outcomes that are already certain, and return the other deliveries."""
    now = brokers.clock()
    unfit = misfits(channel, batch) and misfits(brokers.admitting(channel, batch), batch)
    certain: dict[int, Outcome] = {at: death_by(refusal) for at, refusal in unfit.items()}
    for at, delivery in enumerate(batch):
        if delivery.expires_at is not None and delivery.has_expired(now):
            certain[at] = EXPIRED
        elif delivery.remaining:
            certain[at] = owed(delivery, channel.name)
    if not certain:
        return batch
    for at, outcome in certain.items():
        add(settlement, outcome, [batch[at]])
    return [delivery for at, delivery in enumerate(batch) if at not in certain]
