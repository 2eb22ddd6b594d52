"""A network together with its normalisation."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from aatmatch_fast.data.image_set import ImageFormat
from aatmatch_fast.errors import InputError
from aatmatch_fast.models.blocks import Cut, freeze_all_but
from aatmatch_fast.models.probe import Probe

Head = nn.Linear | nn.Conv2d


class Classifier(nn.Module):
    """Maps `[rows, channels, height, width]` pixels in [0, 1] to logits.

    Grey images broadcast against a colour mean, which is how they enter a pretrained network.
    """

    mean: Tensor
    deviation: Tensor
    cut: Cut | None = None
    """Where the frozen part ends, once `tune_last` has made one."""
    _head_names: Sequence[str] = ()

    def __init__(self, network: nn.Module, mean: Sequence[float], deviation: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        # Constants: they stay out of the state dict, and so out of the momentum model's average.
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(deviation).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalised(images))

    def normalised(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation

    def probabilities(self, rows: Tensor, *, embedded: bool = False) -> Tensor:
        """Of images, or of a probe's features."""
        return (self.probe.logits if embedded and self.probe else self)(rows).softmax(1)

    @property
    def probe(self) -> Probe | None:
        """The network, if its head is one that is fitted to features."""
        return self.network if isinstance(self.network, Probe) else None

    def tune_last(self, blocks: int, format: ImageFormat) -> None:
        """Freeze all that comes before the last blocks."""
        shape = (2, format.channels, format.height, format.width)
        images = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(self.mean)
        unused = self.probe.readout.layer if self.probe else None
        self.cut = freeze_all_but(blocks, self, images, None if unused is None else f"network.body.{unused}".strip("."))

    def heads(self) -> list[Head]:
        """The layers that give the logits, as `examine` found them: one as a rule, and two in a distilled DeiT."""
        return [layer for layer in map(self.get_submodule, self._head_names) if isinstance(layer, Head)]

    def examine(self, format: ImageFormat, classes: int) -> None:
        """Check on blank images that the network gives logits, and find its heads. Lazy modules get their shapes."""
        shape = (2, format.channels, format.height, format.width)
        names = {layer: name for name, layer in self.named_modules() if _could_be_head(layer, classes)}
        ran: list[tuple[nn.Module, Tensor, Tensor]] = []
        with ExitStack() as hooks, torch.enable_grad():
            for layer in names:
                hooks.enter_context(layer.register_forward_hook(lambda layer, x, y: ran.append((layer, x[0], y))))
            try:
                logits = self.eval()(torch.zeros(shape, requires_grad=True))
            except (RuntimeError, ValueError, AssertionError) as error:
                raise InputError(f"The network cannot take images of shape {list(shape)}: {error}") from error
        if not isinstance(logits, Tensor) or logits.shape != (2, classes):
            found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise InputError(
                f"For 2 images in {classes} classes the network must return [2, {classes}] logits, not {found}."
            )
        if ran:  # The last such layer to run is a head, and so is any that reaches the logits without it.
            *others, (last, features, _) = ran
            beside = _history(logits) - _history(features)
            self._head_names = [names[layer] for layer, _, output in others if output.grad_fn in beside] + [names[last]]


def _could_be_head(layer: nn.Module, classes: int) -> bool:
    if isinstance(layer, nn.Conv2d):
        return layer.out_channels == classes and layer.kernel_size == (1, 1) and layer.groups == 1
    return isinstance(layer, nn.Linear) and layer.out_features == classes


def _history(tensor: Tensor) -> set[object]:
    """The nodes of autograd's graph that led to the tensor."""
    seen: set[object] = set()
    pending = [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen
