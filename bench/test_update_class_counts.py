"""The class counts over a pool of 50,000 images. About half of the rows are confident."""

import pytest
import torch

from aatmatch_fast import ops, reference
from bench.sizes import on_a_gpu

POOL = 50_000


@pytest.mark.parametrize(("rows", "classes"), [(448, 10), on_a_gpu(448, 100), (448, 1000), on_a_gpu(77, 2), (3001, 37)])
def test_update_class_counts(race, compiled, device, graph, rows, classes):
    logits = torch.randn(rows, classes, device=device)
    logits[::2] *= 1000
    index = torch.randint(POOL, (rows,), device=device)

    def rival(function):
        table, counts = index.new_full((POOL,), -1), index.new_zeros(classes)

        def run():
            function(logits, index, table, counts, 0.95)
            return table, counts

        return run

    functions = {"fast": ops.update_class_counts, "eager": reference.update_class_counts}
    functions["compiled"] = compiled(reference.update_class_counts)
    race({name: rival(function) for name, function in functions.items()}, graph=graph)
