"""A step as one CUDA graph: one launch in place of hundreds of small ones."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Backward = Callable[[Tensor, Tensor], Tensor]


def capture(
    backward: Backward, model: nn.Module, masks: torch.Generator, tokens: Tensor, labels: Tensor
) -> Backward:
    """``backward``, for batches of this shape. ``masks`` is the generator that it draws from."""
    inputs = tokens.clone(), labels.clone()
    with torch.cuda.device(tokens.device):
        # Libraries must allocate their workspaces before the capture. No weight changes.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                backward(*inputs)
        torch.cuda.current_stream().wait_stream(side)
        model.zero_grad()
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(masks)
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            scores = backward(*inputs)

    def replay(tokens: Tensor, labels: Tensor) -> Tensor:
        inputs[0].copy_(tokens)
        inputs[1].copy_(labels)
        graph.replay()
        return scores.clone()

    return replay
