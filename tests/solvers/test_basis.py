import pytest
import torch

from shapeprobe.solvers.whitening import WhiteningBasis


def make_activations(rows, width):
    generator = torch.Generator().manual_seed(0)
    latent = torch.randn(rows, width, generator=generator) / torch.arange(1, width + 1).sqrt()
    return latent @ torch.randn(width, width, generator=generator) + 3


@pytest.mark.parametrize("copies", [1, 2])
def test_float32_basis_of_wide_site_matches_float64(copies):
    x = make_activations(100, 400).repeat(copies, 1)
    basis, exact = WhiteningBasis.fit(x), WhiteningBasis.fit(x.double())
    assert basis.rank == exact.rank == 99
    torch.testing.assert_close(basis.variance, exact.variance, rtol=1e-3, atol=0)
    z = basis(x)
    torch.testing.assert_close(z.T @ z / len(x), torch.eye(99), atol=1e-3, rtol=0)
    torch.testing.assert_close(z @ basis.unwhiten + basis.mean, x, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("rows", "width"), [(100, 400), (400, 20)])
def test_direction_below_float32_resolution_is_retained(rows, width):
    generator = torch.Generator().manual_seed(0)
    latent = torch.randn(rows, 4, generator=generator)
    x = (latent * torch.tensor([1, 1, 1, 1e-4])) @ torch.randn(4, width, generator=generator)
    z = WhiteningBasis.fit(x)(x)
    assert z.shape[1] == 4
    assert torch.corrcoef(torch.stack([z[:, -1], latent[:, -1]]))[0, 1].abs() > 0.95


def test_constant_wide_site_has_one_zero_axis():
    x = torch.full((5, 30), 2.0)
    assert WhiteningBasis.fit(x)(x).tolist() == [[0.0]] * 5
