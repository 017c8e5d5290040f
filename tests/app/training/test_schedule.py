import pytest
import torch
import transformers

from podtune.training.setup import Schedule


@pytest.mark.parametrize("name", ["constant", "linear", "cosine"])
@pytest.mark.parametrize(("warmup", "steps"), [(0, 1), (0, 9), (1, 9), (4, 9), (9, 9), (12, 9)])
def test_rates_equal_those_of_transformers(name, warmup, steps):
    optimiser = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.3)
    length = [] if name == "constant" else [steps]
    schedule = getattr(transformers, f"get_{name}_schedule_with_warmup")(optimiser, warmup, *length)
    for step in range(1, steps + 1):
        rate = Schedule(name, peak=0.3, warmup_steps=warmup, steps=steps).rate(step)
        assert rate == pytest.approx(schedule.get_last_lr()[0], rel=1e-12, abs=0)
        optimiser.step()
        schedule.step()
