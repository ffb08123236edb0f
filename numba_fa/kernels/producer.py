"""The Hopper kernel's producer: one thread that has the TMA load every tile ahead of its use."""

from typing import NamedTuple

from ..config import HopperSpecialisation
from ..language.arithmetic import int32
from ..language.declarations import device
from ..language.tensor_maps import address_of
from ..language.threads import block_index
from ..language.types import TensorMapArgument
from .feed import Feed
from .problem import Problem
from .rota import IDLE, Rota


class HopperProblem(NamedTuple):
    problem: Problem
    rota: Rota
    q: TensorMapArgument
    k: TensorMapArgument
    v: TensorMapArgument


@device
def produce(config: HopperSpecialisation, arguments: HopperProblem, feed: Feed) -> None:
    problem, rota = arguments.problem, arguments.rota
    q, k, v = address_of(arguments.q), address_of(arguments.k), address_of(arguments.v)
    # With one place for Q, which stays in use to a task's end, K can be on its way sooner.
    k_first = config.q_stages == 1 and not config.q_in_registers

    for round in range(int32(0), rota.rounds):
        number = rota.task_number(config, problem.schedule, block_index(), round)
        if number == IDLE:
            continue
        task = problem.schedule.task(config, number)
        key_start, key_end = problem.key_span(config, task.first_query, config.block_q)
        if k_first and key_end > key_start:
            feed.send_keys(feed.k, k, task, key_start)
        feed.send_task(task, q)
        if not k_first and key_end > key_start:
            feed.send_keys(feed.k, k, task, key_start)
        for key in range(key_start, key_end, int32(config.block_k)):
            feed.send_keys(feed.v, v, task, key)
            if int32(key + config.block_k) < key_end:
                feed.send_keys(feed.k, k, task, key + config.block_k)
    feed.send_no_task()
