"""The fast step makes the plain step's update, for less work."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import config_of, draws_of, edm, noise_images, tiny_spec
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tcm_ray.benchmarks import faithfulness
from tcm_ray.benchmarks.fixtures import preset
from tcm_ray.benchmarks.plain import PlainNetwork, PlainStepper, lively
from tcm_ray.data.blocks import Samples
from tcm_ray.data.loader import Batch
from tcm_ray.method import losses
from tcm_ray.method.objectives.base import Rows
from tcm_ray.method.preconditioners import EDM
from tcm_ray.models import building, dropout
from tcm_ray.models.backbones import layers
from tcm_ray.models.compiling import compiled_run_block
from tcm_ray.runtime.distributed import ProcessGroup
from tcm_ray.runtime.hardware import best_device
from tcm_ray.training import resources
from tcm_ray.training.plan import new_backbone
from tcm_ray.training.row_losses import RowLosses
from tcm_ray.training.step import Stepper, micro_batches

UNETS = ["ddpmpp", "edm2"]


def batch_of(count):
    return Batch(np.arange(count), noise_images(count), np.arange(count) % 3)


def stepper_of(kind, stage="stage2", **changes):
    usual = {"batch": 12, "gap_min": 0.02, "t_prime": 1, "precision": "float32", "compile": False}
    config, network = (
        config_of(stage, **usual | changes),
        edm(lively(tiny_spec(kind) if isinstance(kind, str) else kind)),
    )
    frozen = network.copy() if config.objective.keeps_start else None
    return Stepper(config, network, frozen, ProcessGroup(best_device()), first_gap=config.gap_min)


def rows_of(stepper, step=0):
    batch = batch_of(stepper.config.batch)
    return stepper.rows(batch, stepper.draw(step, batch.rows), batch.rows)


def pair_of(stepper, rows, teacher):
    return stepper.objective.pair(stepper.losses, rows, teacher)


def flat(network):
    return torch.cat([weight.detach().flatten() for weight in network.parameters()])


def update_after(stepper, steps=3):
    start = flat(stepper.state.network)
    for step in range(steps):
        stepper(step, batch_of(stepper.config.batch))
    return flat(stepper.state.network) - start


@pytest.mark.parametrize("kind", UNETS)
@pytest.mark.parametrize(("stage", "optimizer"), [("stage1", "adam"), ("stage2", "radam")])
def test_same_updates_as_the_plain_step_with_torchs_optimizers(kind, stage, optimizer):
    ours = stepper_of(kind, stage, optimizer=optimizer, micro_batch=5, learning_rate=1e-3)
    start = flat(ours.state.network)
    plain = PlainStepper(ours.config, ours.losses.student, ours.group.device)
    for step in range(9):  # RAdam changes its rule at the sixth
        rows = rows_of(ours, step)
        expected_loss = plain(step, rows.images, rows.labels, rows.noise)
        outcome = ours(step, batch_of(12))
        assert outcome.row_losses.cpu().numpy() @ outcome.weights == pytest.approx(expected_loss, rel=2e-3)
    expected = flat(plain.student) - start
    assert (flat(ours.state.network) - start - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("kind", UNETS)
@pytest.mark.parametrize("variant", [{"micro_batch": 1}, {"micro_batch": 5, "recompute": True}])
def test_accumulation_and_recomputing_change_nothing(kind, variant):
    usual = {"dropout": 0.3, "optimizer": "radam", "learning_rate": 1e-2}
    expected = update_after(stepper_of(kind, **usual))
    assert (update_after(stepper_of(kind, **usual, **variant)) - expected).norm() < 2e-3 * expected.norm()
    without_dropout = update_after(stepper_of(kind, **usual | {"dropout": 0}))
    assert (without_dropout - expected).norm() > 0.1 * expected.norm()


@pytest.mark.parametrize("kind", UNETS)
@pytest.mark.parametrize("teacher", [False, True])
def test_prediction_and_target_share_their_masks(kind, teacher):
    stepper = stepper_of(kind, dropout=0.3)
    rows = rows_of(stepper)
    rows = rows._replace(r=rows.t)
    prediction, target = pair_of(stepper, rows, teacher)
    _, unshared = pair_of(stepper, rows._replace(keys=rows.keys.roll(1, 0)), teacher)
    assert (prediction - target).abs().max() < 1e-3 < 0.05 < (prediction - unshared).abs().max()


def test_masks_have_the_right_rate_and_are_independent():
    keys = torch.randint(-(2**31), 2**31, (16, 2), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    masks = torch.cat([dropout.mask(dropout.element_codes(block, (64, 32, 32)), keys, 0.2) for block in (0, 1)])
    assert masks.unique().tolist() == [0, 1.25]
    assert ((masks == 0).float().mean((1, 2, 3)) - 0.2).abs().max() < 0.01
    assert (masks.flatten(1).corrcoef() - torch.eye(32)).abs().max() < 0.02


def test_dropout_can_stop_above_a_resolution():
    stepper = stepper_of("edm2", dropout=0.4, dropout_up_to=4)
    stepper(0, batch_of(12))
    assert {shape[-1] for _, shape, _ in stepper.state.network.codes._made} == {4}


@pytest.mark.parametrize("t_prime", [0.7, 1.3])
def test_boundary_rows_have_a_gradient_when_t_prime_rounds_down(t_prime):
    norms = [stepper_of("ddpmpp", t_prime=t_prime, w_b=w_b)(0, batch_of(12)).gradient_norm for w_b in (0, 100)]
    assert norms[1] > 10 * norms[0] > 0


def test_a_forward_pass_leaves_the_weights_and_an_update_normalises_them():
    stepper = stepper_of("edm2", learning_rate=0.1)
    before = flat(stepper.state.network)
    stepper.losses(rows_of(stepper))
    assert torch.equal(flat(stepper.state.network), before)
    stepper(0, batch_of(12))
    for layer in stepper.state.network.unit_layers():
        assert (layer.weight.flatten(1).square().mean(1).sqrt() - 1).abs().max() < 2e-4


def test_distillation_steps_along_the_diffusion_model():
    stepper = stepper_of("ddpmpp", "stage1", distill=True, gap_min=0.1)
    rows, plain = rows_of(stepper), PlainNetwork(stepper.state.network)

    def f(x, t):
        return EDM(0.5)(lambda x, label: plain(x, label, rows.labels), x, t)

    x = losses.noised(rows.images, rows.noise, rows.t)
    t, r = rows.t[:, None, None, None], rows.r[:, None, None, None]
    expected = f(x + (r - t) * (x - f(x, rows.t)) / t, rows.r)
    torch.testing.assert_close(pair_of(stepper, rows, False)[1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("average", "rate", "decays"), [("exponential", 0.9, [0.9, 0.9]), ("power", 1, [0, 0.25])])
def test_weight_averages(average, rate, decays):
    stepper = stepper_of("mlp", average=average, average_rates=(rate, 0), learning_rate=0.01)
    expected = flat(stepper.state.network)
    for step, decay in enumerate(decays):
        stepper(step, batch_of(12))
        expected = decay * expected + (1 - decay) * flat(stepper.state.network)
    torch.testing.assert_close(flat(stepper.state.averaged_network(0)), expected)


def test_an_overflowing_step_is_skipped_and_halves_the_loss_scale():
    stepper = stepper_of("mlp", precision="float16")
    stepper.state.loss_scale.fill_(2.0**40)
    assert not update_after(stepper, 2).any()
    assert stepper.state.loss_scale == 2.0**38
    stepper.state.loss_scale.fill_(4)
    assert update_after(stepper, 1).any()


@pytest.mark.parametrize("kind", UNETS)
@pytest.mark.parametrize("drift", [None, 0, 1e-4, 1e-2])
def test_paired_bfloat16_keeps_the_residual_that_plain_bfloat16_drowns(kind, drift):
    student, teacher = lively(tiny_spec(kind)), None
    if drift is not None:
        teacher, random = copy.deepcopy(student), torch.Generator().manual_seed(0)
        for weight in teacher.parameters():
            weight.data *= 1 + drift * torch.randn(weight.shape, generator=random)
        teacher.weights_changed()
    real = Samples(noise_images(3), np.arange(3))
    for gap in (0.5, 0.03, 0.001):
        found = faithfulness.cosines(edm(student), teacher and edm(teacher), real, gap, ("paired", "bfloat16"))
        assert min(found["paired"]) > 0.98
    assert drift == 1e-2 or min(found["bfloat16"]) < 0.6


def passes_a_row(name, stage, precision):
    """Counted on the paper's own network and batch, in forward passes of the plain network."""
    config = preset(name, stage)
    network = building.outline(new_backbone(config, config.size, 3, 0))
    network.weights_changed()
    draws = draws_of(config, 0, config.gap_min)
    with torch.device("meta"):
        losses, images = (
            RowLosses(config, edm(network), edm(copy.deepcopy(network)), precision),
            torch.empty(1, *network.spec.image_shape),
        )
        rows = Rows(images, None, images, torch.empty(1), torch.empty(1), torch.empty(1, 2, dtype=torch.int32))
        with FlopCounterMode(display=False) as forward:
            PlainNetwork(network)(images, rows.t, None)
        total = 0
        for teacher in (False, True):
            with FlopCounterMode(display=False) as counted:
                losses(rows, teacher).sum().backward()
            total += counted.get_total_flops() * (draws.teacher == teacher).mean()
    return total / forward.get_total_flops()


@pytest.mark.parametrize(
    ("name", "stage", "precision", "most"),
    [
        ("cifar10", "stage2", "float32", 4),
        ("cifar10", "stage1", "paired", 4),
        ("cifar10", "stage2", "paired", 4.2),  # a teacher row takes a fifth pass, for the change in the weights
        ("imagenet64-s", "stage2", "paired", 4.15),
    ],
)
def test_counted_operations(name, stage, precision, most):
    assert 3.5 < passes_a_row(name, stage, precision) <= most


class NoHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not any(name in str(operation) for name in ("_local_scalar_dense", "nonzero", "is_nonzero")), operation
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", UNETS)
@pytest.mark.parametrize("precision", ["paired", "float16"])
def test_a_step_never_waits_for_the_device(kind, precision):
    stepper = stepper_of(kind, precision=precision, dropout=0.2, optimizer="radam", batch=4)
    with NoHostReads():
        outcome = stepper(0, batch_of(4))
        with pytest.raises(AssertionError):
            outcome.gradient_norm.item()


@pytest.mark.parametrize("kind", UNETS)
def test_blocks_compile_whole_and_only_once(kind):
    graphs = []
    usual = {"precision": "paired", "dropout": 0.2, "optimizer": "radam", "batch": 24, "gap_min": 0.1}
    compiled, eager = stepper_of(kind, **usual), stepper_of(kind, **usual)
    torch._dynamo.reset()
    compiled.losses.run_block = compiled_run_block(backend=lambda graph, inputs: graphs.append(graph) or graph)
    counts, teacher_rows = [], set()
    for step in range(4):
        teacher_rows.add(draws_of(eager.config, step, 0.1).teacher.sum())
        losses = (stepper(step, batch_of(24)).row_losses for stepper in (compiled, eager))
        torch.testing.assert_close(*losses, rtol=0.03, atol=0)
        counts.append(len(graphs))
    assert len(teacher_rows) > 1 and len(set(counts)) == 1
    assert 0 < counts[0] <= 2 * len(eager.state.network.blocks())


@pytest.mark.parametrize("kind", [*UNETS, "mlp"])
def test_the_memory_estimate_covers_what_a_pass_keeps(kind):
    def kept_bytes(rows):
        stepper, kept = stepper_of(kind, batch=rows, dropout=0.2), {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
            stepper.losses(rows_of(stepper))
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())

    estimate = resources.Memory.estimate(config_of("stage2"), lively(tiny_spec(kind)), 1).per_row
    assert 0.2 * estimate < (kept_bytes(8) - kept_bytes(4)) / 4 < 0.9 * estimate


def test_the_largest_network_fits_a_40_gb_card_when_sharded():
    config = preset("imagenet64-xl", "stage2")
    network = building.outline(new_backbone(config, 64, 3, 1000))
    assert resources.Memory.estimate(config, network, 8).rows_within(40e9) >= 8
    assert resources.Memory.estimate(config, network, 1).rows_within(40e9) < 4


def test_micro_batches_are_even_and_of_one_kind():
    found = [(part.start, part.stop, teacher) for part, teacher in micro_batches(np.arange(14) > 8, 4)[1]]
    assert found == [(0, 2, True), (2, 5, True), (5, 8, False), (8, 11, False), (11, 14, False)]


@given(st.lists(st.booleans(), min_size=1, max_size=100), st.integers(8, 40), st.sampled_from([1, 8]))
def test_micro_batches_hold_every_row_in_whole_units(teacher, limit, unit):
    order, parts = micro_batches(np.array(teacher), limit, unit)
    assert np.array_equal(np.concatenate([order[part] for part, _ in parts]), order)
    assert set(order) == set(range(len(teacher))) and len(order) <= len(teacher) + 2 * (unit - 1)
    for part, kind in parts:
        assert {teacher[row] for row in order[part]} == {kind}
        assert len(order[part]) % unit == 0 and len(order[part]) <= limit


@pytest.mark.parametrize("kind", UNETS)
def test_rows_repeated_to_fill_a_shape_change_nothing(kind):
    usual = {"dropout": 0.3, "optimizer": "radam", "learning_rate": 1e-2}
    padded, plain = stepper_of(kind, **usual), stepper_of(kind, **usual)
    padded._row_unit, plain._row_unit = 8, 1
    torch.testing.assert_close(*(s(0, batch_of(12)).row_losses for s in (padded, plain)), rtol=1e-3, atol=0)
    expected = update_after(plain)
    assert (update_after(padded) - expected).norm() < 2e-3 * expected.norm()


def test_the_compilers_group_norm_is_torchs_even_far_from_zero():
    norm, random = layers.GroupNorm(16), torch.Generator().manual_seed(0)
    for weight in norm.parameters():
        weight.data.normal_(generator=random)
    x = (300 + torch.randn(2, 16, 4, 4, generator=random) + torch.randn(16, 1, 1, generator=random)).requires_grad_()
    found, expected = torch.compile(norm, backend="eager")(x), copy.deepcopy(norm).double()(x.double()).float()
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    gradients = [torch.autograd.grad(y.sin().sum(), x)[0] for y in (found, expected)]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", UNETS)
def test_inductor_keeps_the_masks_and_the_residual(kind):
    usual = {"precision": "paired", "dropout": 0.3, "optimizer": "radam", "gap_min": 0.001, "learning_rate": 1e-2}
    torch._dynamo.reset()
    expected = update_after(stepper_of(kind, "stage1", **usual | {"precision": "float32"}), 1)
    found = update_after(stepper_of(kind, "stage1", **usual, compile=True), 1)
    assert (found - expected).norm() < 0.1 * expected.norm()
