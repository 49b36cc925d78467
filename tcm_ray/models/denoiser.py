"""A backbone inside a preconditioner."""

from collections.abc import Sequence

from torch import Tensor, nn

from tcm_ray.models import building
from tcm_ray.models.backbone import Backbone, Pass, RunBlock
from tcm_ray.models.dropout import Dropout
from tcm_ray.models.spec import PreconditionerSpec


class Denoiser(nn.Module):
    """f(x, t, labels)."""

    def __init__(self, backbone: Backbone, preconditioner: PreconditionerSpec) -> None:
        super().__init__()
        self.backbone = backbone
        self.preconditioner = building.preconditioner(preconditioner).to(next(backbone.parameters()).device)
        self.time_range = preconditioner.time_range
        self._spec = preconditioner

    def copy(self) -> "Denoiser":
        """The same function, with weights of its own."""
        return Denoiser(building.copy_of(self.backbone), self._spec)

    def forward(
        self, x: Tensor, t: Tensor, labels: Tensor | None, precision: str = "float32", run_block: RunBlock | None = None
    ) -> Tensor:
        return denoise_together([(self, x, t)], labels, None, precision, run_block)[0]


def denoise_together(
    calls: Sequence[tuple[Denoiser, Tensor, Tensor]],
    labels: Tensor | None,
    dropout: Dropout | None,
    precision: str,
    run_block: RunBlock | None,
) -> list[Tensor]:
    """f for one (denoiser, x, t) or two, as `Backbone.paired_forward` runs them."""
    passes = [Pass(f.backbone, *f.preconditioner.inputs(x, t)) for f, x, t in calls]
    outputs = passes[0].network.paired_forward(passes, labels, dropout, precision, run_block)
    return [f.preconditioner.denoised(x, t, output) for (f, x, t), output in zip(calls, outputs, strict=True)]
