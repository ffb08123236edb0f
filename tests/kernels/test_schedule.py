from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from numba_fa.config import Specialisation
from numba_fa.kernels.schedule import Schedule

CONFIG = Specialisation("mma", 64, 64, 4, "float16", 64, 64, True)
SMALL = st.integers(1, 5)


@given(batch=SMALL, kv_heads=SMALL, group=SMALL, section=st.integers(1, 30), blocks=SMALL)
def test_every_task_comes_once(batch, kv_heads, group, section, blocks):
    heads = kv_heads * group
    schedule = Schedule(heads, group, batch * heads, section, blocks)
    tasks = [schedule.task(CONFIG, number) for number in range(batch * heads * blocks)]
    expected = product(range(batch), range(heads), range(blocks))
    assert sorted(tasks) == [(b, h, h // group, 64 * i) for b, h, i in expected]


def test_a_section_starts_with_its_longest_tasks():
    schedule = Schedule(
        heads=3, heads_per_kv_head=1, all_heads=3, section_heads=2, tasks_per_head=2
    )
    tasks = [schedule.task(CONFIG, number) for number in range(6)]
    order = [(task.head, task.first_query) for task in tasks]
    assert order == [(0, 64), (1, 64), (0, 0), (1, 0), (2, 64), (2, 0)]
