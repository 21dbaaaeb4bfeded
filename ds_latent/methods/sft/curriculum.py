"""When each stage of the curriculum begins."""

import math

from ds_latent.common.errors import UserError
from ds_latent.config.schema import SftConfig
from ds_latent.data.schedule import Schedule
from ds_latent.trainer.schedules import Plan


def stage_range(sft: SftConfig, usual_first: int, cap: int) -> tuple[int, int]:
    """The first stage and the last."""
    last = cap if sft.last_stage is None else sft.last_stage
    first = min(usual_first, last) if sft.first_stage is None else sft.first_stage
    first = first if sft.curriculum else last
    if max(first, last) > cap:
        name = "first" if first > cap else "last"
        raise UserError(f"sft.{name}_stage exceeds latent.max_thoughts, {cap}")
    if first > last:
        raise UserError(f"sft.first_stage exceeds sft.last_stage, {last}")
    return first, last


def plan_curriculum(
    sft: SftConfig, order: Schedule, horizon: int, first: int, last: int, longest_chain: int
) -> Plan:
    """At the pace of the settings, if that reaches every stage that the data needs.

    Otherwise those stages share the run evenly, and with more stages than steps some get none.
    """
    stages = min(last, longest_chain) - first + 1
    if pace := sft.steps_per_stage or order.steps_in(sft.epochs_per_stage or 0):
        starts = [math.ceil(n * pace) + 1 for n in range(1, last - first + 1)]
        starts = [start for start in starts if start <= horizon]
        if len(starts) + 1 >= stages:
            return Plan(horizon, first, starts)
    return Plan(horizon, first, [n * horizon // stages + 1 for n in range(1, stages)])
