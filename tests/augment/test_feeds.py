import errno
import os
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from aatmatch_fast.augment import BatchLayout, feeds, native
from aatmatch_fast.augment.plan import Plan
from aatmatch_fast.config.augment import AugmentSettings
from aatmatch_fast.data.arrays import ArrayImages
from aatmatch_fast.errors import InputError
from aatmatch_fast.linux.memory import free_bytes
from tests.augment import pillow_views
from tests.augment.samples import CPU, LAYOUT, NAMES, batch_at, feed_of, pictures, pool_of

PIXELS = pictures(30, 12, 16)
POOL = pool_of(PIXELS)
STEPS = [0, 1, 254, 255, 256, 257, 5, 5, 10**9]  # Across a refill, back, the same again and far on.
LAYOUTS = {
    "two streams": LAYOUT,
    "labeled only": BatchLayout(10, ("weak",), 12, ()),
    "pool only": BatchLayout(4, (), 6, ("weak", "weak")),
    "many views": BatchLayout(2, ("strong", "weak"), 4, ("weak", "strong", "strong")),
}
each_storage = pytest.mark.parametrize("storage", ["memory", "disk"])


def contents(batch):
    return batch.images, batch.labels, batch.index, batch.pool_labels


@each_storage
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_batches_are_the_plan_carried_out_by_pillow(layout, storage, device, monkeypatch):
    monkeypatch.setattr(native, "_BYTES_PER_BLOCK", 7 * PIXELS[0].size)
    plan = Plan(POOL, layout, AugmentSettings(), seed=3, rank=1, ranks=2)
    with closing(feed_of(POOL, layout, device=device, seed=3, rank=1, ranks=2, storage=storage)) as feed:
        batches = [batch_at(feed, step, device) for step in STEPS]
    for step, batch in zip(STEPS, batches, strict=True):
        steps = plan.draw(step, 1)
        assert torch.equal(batch.images.cpu(), pillow_views.views(PIXELS, steps.views[0], NAMES))
        for field in ("labels", "index", "pool_labels"):
            assert getattr(batch, field).tolist() == getattr(steps, field)[0].tolist()
        assert [len(view) for view in batch.labeled] == [layout.labeled // 2] * len(layout.labeled_views)
        assert [len(view) for view in batch.unlabeled] == [layout.unlabeled // 2] * len(layout.unlabeled_views)
        assert torch.equal(torch.cat(batch.labeled + batch.unlabeled), batch.images)


@each_storage
def test_a_trace_replays_across_refills(storage):
    with closing(feed_of(POOL, channels_last=True, storage=storage)) as feed:
        feed.prepare(0)
        traced = make_fx(lambda step: contents(feed.batch(step)))(torch.tensor(0))
        for step in STEPS:
            feed.prepare(step)
            replayed = traced(torch.tensor(step))
            assert replayed[0].is_contiguous(memory_format=torch.channels_last)
            assert all(map(torch.equal, replayed, contents(batch_at(feed_of(POOL), step))))


@each_storage
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_replays_while_the_host_runs_ahead(storage):
    device = torch.device("cuda")
    with closing(feed_of(POOL, device=device, storage=storage)) as feed:
        step, graph, replayed = torch.tensor(0, device=device), torch.cuda.CUDAGraph(), []
        batch_at(feed, 0, device)
        with torch.cuda.graph(graph):
            batch = feed.batch(step)
        torch.cuda._sleep(10**9)
        for number in STEPS:
            feed.prepare(number)
            step.fill_(number)
            graph.replay()
            replayed.append(batch.images.clone())
    for number, images in zip(STEPS, replayed, strict=True):
        assert torch.equal(images.cpu(), batch_at(feed_of(POOL), number).images)


def test_a_feed_with_no_unlabeled_stream_decodes_only_labeled_images():
    class Recorded(ArrayImages):
        def read(self, indices):
            asked.extend(indices)
            return super().read(indices)

    asked = []
    feed_of(pool_of(Recorded(PIXELS)), LAYOUTS["labeled only"])
    assert asked == np.flatnonzero(POOL.labels >= 0).tolist()


@pytest.mark.parametrize(
    ("times_free", "ranks", "kind"),
    [(5, 1, native.ResidentFeed), (3, 1, native.StreamedFeed), (5, 2, native.StreamedFeed)],
)
def test_storage_follows_free_memory(times_free, ranks, kind, monkeypatch):
    monkeypatch.setattr(feeds, "free_bytes", lambda device: times_free * PIXELS.size)
    with closing(feed_of(POOL, ranks=ranks)) as feed:
        assert isinstance(feed, kind)


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/", {}, 8192),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "5000"}, 5000),
        ("4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": "3000"}, 3000),
    ],
)
def test_free_memory_respects_a_container(membership, limits, expected, tmp_path):
    files = {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 8 kB", "proc/self/cgroup": membership}
    for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert free_bytes(CPU, tmp_path) == expected


def test_the_file_of_decoded_images_has_no_name_to_leave_behind(tmp_path):
    with closing(feed_of(POOL, storage="disk", scratch_folder=str(tmp_path))) as feed:
        batch_at(feed, 0)
        assert not list(tmp_path.iterdir())


def test_a_full_disk_or_a_missing_folder_says_what_to_do(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(InputError, match=r"No such file.*augment\.scratch_folder"):
        feed_of(POOL, storage="disk", scratch_folder=str(tmp_path / "missing"))
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(InputError, match=r"No space left.*augment\.scratch_folder"):
        feed_of(POOL, storage="disk", scratch_folder=str(tmp_path))


def test_missing_dali_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    for module in ("dali", "dali_graph"):
        monkeypatch.delitem(sys.modules, f"aatmatch_fast.augment.{module}", raising=False)
    with pytest.raises(InputError, match=r'pip install "\.\[dali\]"'):
        feed_of(POOL, pipeline="dali")
