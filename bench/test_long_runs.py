"""What must not grow: memory with the steps, and a step's time with the pool."""

import numpy as np
import psutil

from aatmatch_fast import Config, Trainer, data


def trainer(pool_size, device, callbacks=(), **options):
    images = np.random.default_rng(0).integers(0, 256, (pool_size, 8, 8, 1), dtype=np.uint8)
    dataset = data.from_arrays(images, np.where(np.arange(pool_size) < 100, np.arange(pool_size) % 10, -1))
    return Trainer(Config(recipe="digits", device=str(device), **options), dataset, callbacks=callbacks, quiet=True)


def test_memory_over_many_steps(record, device, large, tmp_path):
    """One batch of views that a step kept would add 40 MB in 8,000 steps."""
    resident, steps = {}, 20_000 if large else 9_000

    def watch(step, metrics):
        if step % 1000 == 0:
            resident[step] = round(psutil.Process().memory_info().rss / 1e6, 1)

    trainer(5000, device, [watch], steps=steps, batch_size=4, mu=2, checkpoint_every=500).fit(tmp_path)
    record(resident_mb_by_step=resident)
    assert max(resident.values()) - resident[1000] < 15


def test_pool_size(race, device):
    """A turn is 256 steps, so that it includes drawing the plan."""

    def turn(step):
        return lambda: [step.advance() for _ in range(256)]

    steps = {f"{size:,} images": trainer(size, device, steps=10**6, batch_size=4).step for size in (5_000, 500_000)}
    small, big = race({name: turn(step) for name, step in steps.items()}, yardsticks=list(steps)[1:], rounds=3).values()
    assert all(step.meter.failed_step() is None for step in steps.values())
    assert big.ms < 1.25 * small.ms
