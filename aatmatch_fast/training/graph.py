"""The whole step as one CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from aatmatch_fast import torch_private
from aatmatch_fast.training.rehearsal import rehearsal, replay_obstacle
from aatmatch_fast.training.step import Step


@contextmanager
def launcher(step: Step, say: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """What runs the prepared step: its graph's replay, or else the step itself. The state stays as it was.

    The graph and its memory end with the context.
    """
    train = step.settings.train
    if step.device.type != "cuda" or train.backend != "fast" or not train.graph:
        yield step
        return

    graph = torch.cuda.CUDAGraph()
    try:
        if obstacle := _capture(step, graph):
            say(f"This step cannot be replayed as a CUDA graph, so it runs eagerly and more slowly: {obstacle}.")
            graph.reset()  # Only another rank's capture may have failed.
        yield step if obstacle else graph.replay
    finally:
        # An exception's traceback keeps the graph alive, and at exit NCCL would wait for its end for ever.
        graph.reset()
    torch.cuda.empty_cache()  # Not after an exception: this waits for the GPU, which may wait for a dead rank.


def _capture(step: Step, graph: torch.cuda.CUDAGraph) -> str | None:
    """Gives the obstacle, if there is one."""
    # Libraries set up their workspaces per stream, so the warm-up runs on the stream that is captured.
    stream, current = torch.cuda.Stream(), torch.cuda.current_stream()
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        obstacle = _on_any_rank(step, replay_obstacle(step))
    current.wait_stream(stream)
    if obstacle:
        return obstacle

    pool = torch.cuda.graph_pool_handle()
    with rehearsal(step):
        step.feed.prepare(int(step.number))
        try:
            # Other threads, such as those that prefetch, may go on calling CUDA. The outer context puts the
            # stream back even if ending the capture raises.
            with torch.cuda.stream(current), torch.cuda.graph(graph, pool, stream, "thread_local"):
                step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            obstacle = str(error.__context__ or error).partition("\n")[0] or type(error).__name__
        if obstacle:  # Out here the exception is gone, with the tensors that its frames held.
            graph.reset()
            _end_failed_capture(step.device, pool)
    return _on_any_rank(step, obstacle)


def _on_any_rank(step: Step, obstacle: str | None) -> str | None:
    return next(filter(None, step.ranks.collect(obstacle)), None)


def _end_failed_capture(device: torch.device, pool: tuple[int, int]) -> None:
    """Undo what torch leaves half done, which differs between its versions."""
    generator = torch.cuda.default_generators[device.index]
    generator.graphsafe_set_state(generator.clone_state())  # The state is still marked as capturing. A clone is not.
    if torch.cuda.get_allocator_backend() != "native":
        return
    with suppress(RuntimeError):  # torch 2.11's allocator thinks that the capture goes on, and then frees nothing.
        torch_private.stop_allocating_to_pool(device, pool)
    gc.collect()
    torch.cuda.empty_cache()
    # Before 2.14, torch keeps its hold on the pool. That shows in unused memory which has just not been freed.
    if any(part["segment_pool_id"] == pool and not part["active_size"] for part in torch.cuda.memory_snapshot()):
        torch_private.release_pool(device, pool)
        torch.cuda.empty_cache()
