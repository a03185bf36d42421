"""Replaying the step as a CUDA graph, which spares launching its kernels one by one."""

from collections.abc import Callable

import torch
from torch import Tensor

from demur.base.errors import first_line
from demur.base.messages import say, warn
from demur.training.step import Step
from demur.training.views import TrainingBatch

_STEPS_BEFORE_CAPTURE = 3  # real steps, in which cuDNN picks kernels and optimiser state appears


def fastest_form(step: Step) -> Callable[[TrainingBatch], Tensor]:
    if step.device.type != "cuda":
        return step
    if step.obstacle_to_capture:
        say(f"This stage runs without a CUDA graph: {step.obstacle_to_capture}.")
        return step
    return CapturedStep(step)


class CapturedStep:
    def __init__(self, step: Step) -> None:
        self.step, self.calls = step, 0
        self.stream = torch.cuda.Stream(step.device)
        self.captured: tuple[torch.cuda.CUDAGraph, TrainingBatch, Tensor] | None = None

    def __call__(self, batch: TrainingBatch) -> Tensor:
        self.calls += 1
        with torch.cuda.device(self.step.device):
            if self.calls <= _STEPS_BEFORE_CAPTURE:
                return self._on_side_stream(batch)
            if self.calls == _STEPS_BEFORE_CAPTURE + 1:
                self._capture(batch)
            if self.captured is None:
                return self.step(batch)
            graph, inputs, losses = self.captured
            for slot, value in zip(inputs, batch, strict=True):
                slot.copy_(value)
            graph.replay()
            return losses

    def _on_side_stream(self, batch: TrainingBatch) -> Tensor:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            losses = self.step(batch)
        torch.cuda.current_stream().wait_stream(self.stream)
        return losses

    def _capture(self, batch: TrainingBatch) -> None:
        graph, inputs = torch.cuda.CUDAGraph(), TrainingBatch(*(part.clone() for part in batch))
        self.step.optimisers.zero_grad()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        stream, draws = torch.cuda.current_stream(), generator.clone_state()
        try:
            # In the global mode, any other thread that pins memory would break the capture.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                losses = self.step(inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # A failed capture can leave torch on the side stream, with its generator capturing.
            torch.cuda.set_stream(stream)
            generator.graphsafe_set_state(draws)
            warn(f"The step runs without a CUDA graph: {first_line(error)}")
        else:
            self.captured = graph, inputs, losses
