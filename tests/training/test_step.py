from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax
from scipy.stats import entropy
from support import tinted
from torch.utils._python_dispatch import TorchDispatchMode

from demur.fitting.trained.stages import plan_specs
from demur.networks.network import Network, NetworkOutput, NetworkSpec
from demur.training import capture
from demur.training.losses import TERMS, stop_gradient_kl
from demur.training.muon import Muon, orthogonalised
from demur.training.optimisers import rate_factor
from demur.training.recipes import RECIPES
from demur.training.stage import Augmentation
from demur.training.step import Step
from demur.training.views import Key, Targets, TrainingBatch, ViewMaker

PIXELS, LABELS = map(torch.from_numpy, tinted(4))
BATCH = TrainingBatch(PIXELS, LABELS, PIXELS)


def step_for(stage, device="cpu", **options):
    spec = plan_specs([replace(stage, network=0)], NetworkSpec("shallow", 3, (16, 16), width=0.05))[
        0
    ]
    return Step(Network(spec).to(device), stage, **options)


def term(name, logits, labels=(0, 0), **extra):
    views = [NetworkOutput(z, z, dict.fromkeys(extra, z)) for z in logits]
    labels = torch.tensor(labels)
    return float(TERMS[name].compute(views, Targets(labels, torch.eye(2)[labels], labels)))


def test_consistency_is_kl_and_moves_only_the_strong_view():
    weak, strong = (torch.randn(5, 4, requires_grad=True) for _ in range(2))
    loss = stop_gradient_kl(weak, strong)
    expected = entropy(softmax(weak.detach(), 1), softmax(strong.detach(), 1), axis=1).mean()
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    assert weak.grad is None and strong.grad.abs().sum() > 0


def test_terms_against_references():
    a, b = torch.tensor([[2.0, 0], [0, 1]]), torch.tensor([[0.0, 1], [3, 0]])
    p, q = softmax(a.numpy(), 1), softmax(b.numpy(), 1)
    assert term("jensen-shannon", [a, b]) == pytest.approx(
        (jensenshannon(p, q, axis=1) ** 2).mean(), 1e-5
    )
    assert term("outliers", [a]) == pytest.approx(-np.log(p).mean())
    assert term("rotation", [a, b], rotation=1) == pytest.approx(-np.log([p[:, 0], q[:, 1]]).mean())
    assert term("logit-norm", [a]) == pytest.approx(25 / 2) == term("logit-norm", [a * 9])


def test_the_contrastive_loss_against_a_plain_loop():
    views = [torch.randn(2, 5) for _ in range(4)]
    points = torch.nn.functional.normalize(torch.cat(views))
    pairs = [(label, view // 2) for view in range(4) for label in (0, 1)]
    losses = []
    for i, anchor in enumerate(points):
        weights = {j: (anchor @ other / 0.07).exp() for j, other in enumerate(points) if j != i}
        shares = [w / sum(weights.values()) for j, w in weights.items() if pairs[j] == pairs[i]]
        losses.append(-np.log(shares).mean())
    assert term("contrastive", views, (0, 1), projection=1) == pytest.approx(np.mean(losses), 1e-4)


@pytest.mark.parametrize(
    ("recipe", "views", "decay"),
    [
        ("plain", 1, 5e-4),
        ("puzzle-shuffle", 1, 5e-4),
        ("consistency", 2, 1e-4),
        ("self-supervised", 4, 1e-4),
        ("consistency-rotation", 8, 1e-4),
    ],
)
def test_the_papers_recipes_keep_their_settings_and_cost_in_one_pass(recipe, views, decay):
    (stage,) = RECIPES[recipe].stages
    assert (stage.epochs, stage.batch_size) == (200, 128)
    assert tuple(vars(stage.optimiser).values()) == ("sgd", 0.1, decay, "steps")
    step, seen = step_for(stage), []
    step.forward.register_forward_hook(lambda module, inputs, _: seen.append(len(inputs[0])))
    step(BATCH)
    assert seen == [views * len(PIXELS)]


def test_turns_come_after_flips_and_only_the_labelled_view_is_shuffled():
    network = Network(NetworkSpec("shallow", 3, (16, 16), width=0.05))
    maker = ViewMaker(Augmentation(puzzle=1, puzzle_grid=4), network)
    images, targets = maker(BATCH, [Key("weak"), Key("weak", transform=1), Key("labelled")])
    weak, turned, labelled = images.chunk(3)
    assert torch.equal(turned, weak.rot90(1, (2, 3)))
    assert not torch.equal(labelled, weak)
    assert torch.equal(labelled.flatten(2).sort().values, weak.flatten(2).sort().values)
    assert targets.soft.amax(1).tolist() == pytest.approx([1 - 2 / 3 * 3 / 15] * 12)


class HostTraffic(TorchDispatchMode):
    """Records what a GPU would have to wait for: values read back, data-dependent shapes, and
    tensors built from Python numbers."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else []
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        waits = (
            "_local_scalar_dense",
            "nonzero",
            "masked_select",
            "lift_fresh",
            "equal",
            "bincount",
        )
        if by_mask or name in waits or "unique" in name:
            self.found.append(name)
        return operation(*args, **(kwargs or {}))


TUNED = RECIPES["scratch"].stages[0]
STAGES = {f"{name} {i}": s for name, recipe in RECIPES.items() for i, s in enumerate(recipe.stages)}
STAGES |= {
    name: replace(TUNED, augmentation=Augmentation(augment=name, puzzle=0.5, puzzle_label="ssim"))
    for name in ("cutout", "mixup", "cutmix", "resizemix")
}
STAGES["augmix"] = replace(TUNED, losses={"cross-entropy": 1, "jensen-shannon": 12, "outliers": 1})


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_a_step_never_waits_for_the_host(stage):
    step = step_for(stage)
    step(BATCH)
    with HostTraffic() as traffic:
        losses = step(BATCH)
    assert traffic.found == []
    assert losses.isfinite().all() and step.obstacle_to_capture is None


def test_puzzle_mix_does_wait_and_says_so():
    step = step_for(replace(TUNED, augmentation=Augmentation(augment="puzzle-mix")))
    with HostTraffic() as traffic:
        step(BATCH)
    assert traffic.found and "Puzzle Mix" in step.obstacle_to_capture


def test_a_bf16_step_computes_in_bf16_and_keeps_float32_weights_and_losses():
    step, computed = step_for(TUNED, bf16=True), []
    step.forward.backbone.register_forward_hook(lambda _, __, output: computed.append(output.dtype))
    losses = step(BATCH)
    assert computed == [torch.bfloat16]
    assert losses.dtype == torch.float32 and losses.isfinite().all()
    assert {p.dtype for p in step.forward.parameters()} == {torch.float32}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU: set CUDA_VISIBLE_DEVICES=0")
@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_a_captured_step_draws_afresh_and_follows_the_schedule(stage):
    step = step_for(stage, "cuda", bf16=True)
    run, batch = capture.fastest_form(step), TrainingBatch(*(part.cuda() for part in BATCH))
    for _ in range(6):
        run(batch)
    assert run.captured is not None
    step.optimisers.scale_rates(0)
    weight = next(p for p in step.forward.parameters() if p.requires_grad and p.ndim == 2)
    before = weight.clone()
    assert not torch.equal(run(batch).clone(), run(batch))
    assert torch.equal(weight, before)
    step.optimisers.scale_rates(1)
    run(batch)
    assert not torch.equal(weight, before)


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_newton_schulz_nears_the_polar_factor(shape):
    matrices = torch.randn(3, *shape)
    u, _, v = torch.linalg.svd(matrices, full_matrices=False)
    scales = u.mT @ orthogonalised(matrices) @ v.mT
    assert torch.allclose(scales, torch.eye(8).expand(3, 8, 8), atol=0.35)


def test_muon_treats_batched_filters_as_it_treats_each_alone():
    weights, gradients = torch.randn(2, 2, 6, 4, 3, 3)
    filters = [torch.nn.Parameter(weight.clone()) for weight in weights]
    for weight, gradient in zip(filters, gradients, strict=True):
        weight.grad = gradient
    Muon(filters, torch.tensor(0.1)).step()
    update = orthogonalised(gradients[1].view(1, 6, -1)).view(6, 4, 3, 3)
    assert torch.allclose(
        filters[1], weights[1] / weights[1].norm() * 6**0.5 - 0.1 * update, atol=1e-5
    )


def test_schedules():
    assert [rate_factor("steps", s, 200) for s in (99, 100, 150)] == pytest.approx([1, 0.1, 0.01])
    assert [rate_factor("linear", s, 100) for s in (4, 10, 55)] == pytest.approx([0.5, 1, 0.5])
