import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import config_of, draws_of

from tcm_ray.method import losses, preconditioners, samplers, schedules, times


def test_student_quantiles_are_the_papers():
    found = times.log_student(np.array([0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99]), 0.2, 0.01, times.TimeRange(1))
    np.testing.assert_allclose(found, [1.001, 1.013, 1.043, 1.221, 2.520, 10.37, 61.13], rtol=0.01)
    shares = stats.t.cdf(np.log([*found, 80]) / 0.2, 0.01) - 0.5
    np.testing.assert_allclose(shares[:-1] / shares[-1], [0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99], rtol=1e-6)


@given(st.floats(-3, 2), st.floats(0.3, 3), st.sampled_from([0.002, 1.0, 4.0]))
def test_normal_times_are_truncated_not_clamped(mean, deviation, lowest):
    uniform, ends = np.linspace(0.01, 0.99, 9), (np.log([lowest, 80]) - mean) / deviation
    expected = np.exp(stats.truncnorm.ppf(uniform, *ends, mean, deviation))
    np.testing.assert_allclose(times.log_normal(uniform, mean, deviation, times.TimeRange(lowest)), expected, rtol=1e-6)


def test_schedules():
    assert [schedules.gap(step, 2, 25_000, 0.001) for step in (0, 24_999, 25_000, 10**9)] == [0.5, 0.5, 0.25, 0.001]
    assert [schedules.learning_rate(step, 1e-3, 2000, 0) for step in (0, 2000, 8000)] == [1e-3, 1e-3, 5e-4]
    assert schedules.learning_rate(4, 1.0, None, 10) == 0.5
    assert [schedules.power_average_decay(step, 1) for step in (0, 1, 3)] == [0, 0.25, 0.5625]


def test_every_grey_level_survives_the_round_trip():
    pixels = torch.arange(256, dtype=torch.uint8).reshape(1, 16, 16, 1)
    assert torch.equal(preconditioners.to_pixels(preconditioners.from_pixels(pixels)), pixels)


@pytest.mark.parametrize("c", [0, 1e-8, 0.06])
def test_a_zero_residual_has_a_finite_gradient(c):
    a = torch.ones(2, 1, 2, 2, requires_grad=True)
    losses.pseudo_huber(a, torch.ones(2, 1, 2, 2), c).sum().backward()
    assert torch.equal(a.grad, torch.zeros_like(a))


def test_the_earlier_time_never_reaches_zero():
    assert times.earlier_time(np.array([0.002, 0.5]), 0.5).tolist() == [1e-6, 1e-6]


@given(st.sampled_from([0.7, 1.3, 0.1, 1.0, 4.1]), st.integers(4, 300), st.floats(0.25, 0.9), st.integers(0, 10**6))
def test_boundary_rows_and_weights_belong_to_the_global_batch(t_prime, batch, rho, step):
    config = config_of("stage2", t_prime=t_prime, batch=batch, rho=rho, w_b=0.3)
    whole = draws_of(config, step, 0.001)
    assert whole.boundary.sum() == config.objective.boundary_rows > 0
    assert whole.teacher[whole.boundary].all() and (whole.t[whole.boundary] == np.float32(t_prime)).all()
    assert (whole.t >= np.float32(t_prime)).all() and (whole.t <= 80).all()
    assert whole.weights[whole.boundary].sum() == pytest.approx(0.3, rel=1e-5)
    assert whole.weights[~whole.boundary].sum() == pytest.approx(1, rel=1e-5)
    part = draws_of(config, step, 0.001, np.array([3, 1]))
    for name in ("t", "r", "weights", "boundary", "teacher", "keys"):
        np.testing.assert_array_equal(getattr(part, name), getattr(whole, name)[[3, 1]])


def test_a_few_consistency_rows_go_to_the_teacher():
    draws = draws_of(config_of("stage2", t_prime=1, batch=60_000, rho=0.25), 0, 0.001, np.arange(60_000))
    assert draws.teacher[~draws.boundary].mean() == pytest.approx(0.026, abs=0.003)


def test_heun_follows_the_exact_flow_of_a_gaussian_in_35_calls():
    calls = []

    def denoise(x, t):
        calls.append(t)
        return x * losses.per_row(preconditioners.EDM(0.5).c_skip(t))

    noise = torch.ones(1, 1, 1, 1, dtype=torch.float64)
    assert samplers.heun_sample(denoise, noise, samplers.heun_times(35, times.TimeRange())).item() == pytest.approx(
        0.5, rel=0.06
    )
    assert len(calls) == 35 and calls[0] == 80 and calls[-1].item() == pytest.approx(0.002)
    assert samplers.heun_sample(denoise, noise, samplers.heun_times(255, times.TimeRange())).item() == pytest.approx(
        0.5, rel=0.002
    )


def test_each_further_step_adds_fresh_noise_at_its_time():
    assert samplers.consistency_times(3, 5.0, 80) == [80, 20, 5]
    noise, at = [torch.ones(2, 1, 1, 1), torch.full((1, 1, 1, 1), 3.0)], [torch.tensor([80.0, 80]), torch.tensor([2.0])]
    assert samplers.consistency_sample(lambda x, t: x / 2, noise, at).flatten().tolist() == [23, 40]
