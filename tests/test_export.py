import re
import subprocess
import sys

import numpy as np
import pytest
from support import make_model

from tcm_ray import Generator


@pytest.mark.parametrize(("kind", "names", "steps"), [("ddpmpp", (), 1), ("edm2", ("a", "```\n# b", "c"), 2)])
def test_the_model_cards_code_draws_our_pictures_without_this_package(kind, names, steps, tcm, tmp_path):
    model, out = make_model(tmp_path / "model", kind, names=names), tmp_path / "export"
    tcm("export", model, out, "--steps", steps, "--onnx")
    (code,) = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
    lone = "program(*map(torch.from_numpy, inputs([3]).values()))"
    program = f"import sys\nsys.modules['tcm_ray'] = None\n{code}\nnp.savez('drawn', images, onnx_images, {lone})"
    subprocess.run([sys.executable, "-c", program], cwd=out, check=True)
    expected, drawn = Generator.load(model).sample(range(8), steps).astype(int), np.load(out / "drawn.npz")
    for found, wanted in zip(drawn.values(), (expected, expected, expected[3:4]), strict=True):
        assert found.shape == wanted.shape and np.abs(found - wanted).max() <= 1
    assert "--overwrite" in tcm.refuses("export", model, out)
    assert "holds other files" in tcm.refuses("export", model, model, "--overwrite")
