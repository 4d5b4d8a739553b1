from types import SimpleNamespace

import pytest
import torch

from laa3d_baselines.config.sections import TrainSettings
from laa3d_baselines.training.detection import build_detection_job
from laa3d_baselines.training.distributed import init_distributed
from laa3d_baselines.training.optimization import TrainStep
from laa3d_devkit.errors import LAA3DError
from tests.baselines import toys


class Layers(torch.nn.Sequential):
    """Muon takes the first weight, and AdamW the rest."""

    def __init__(self):
        super().__init__(torch.nn.Linear(32, 32), torch.nn.Linear(32, 1))

    def forward(self, batch):
        return {"loss": 1e-3 * super().forward(torch.ones(32, device=self[0].weight.device)).float().sum()}


def test_float16_overflow_skips_both_optimizers():
    model, batch = Layers(), SimpleNamespace(count=torch.tensor(1))
    train_step = TrainStep(model, TrainSettings(optimizer="muon", precision="fp16"), init_distributed())
    before = [weight.clone() for weight in model.parameters()]
    hook = model[1].bias.register_hook(lambda gradient: gradient * torch.nan)
    train_step.compute_gradients([batch])
    train_step.update_weights(0.1)
    assert all(map(torch.equal, before, model.parameters())) and train_step.state_dict()["scaler"]["scale"] == 2**15
    hook.remove()
    train_step.compute_gradients([batch])
    train_step.update_weights(0.1)
    assert not any(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize("pretrained", [False, True])
def test_freeze_depthwise_applies_only_to_pretrained_kernels(toy, pretrained):
    job = build_detection_job(toys.make_tiny_recipe({"model.pretrained": pretrained}), toy, pretrained=False)
    TrainStep(job.model, job.settings, init_distributed())
    frozen = [name for name, weight in job.model.named_parameters() if not weight.requires_grad]
    assert bool(frozen) == pretrained and all("conv_dw" in name for name in frozen)


def test_detection_job_requires_box_of_protocol_class(tmp_path):
    ds = toys.write_dataset(
        tmp_path, [*toys.generate_frames(["train"], ["kite"]), *toys.generate_frames(["test"], ["MAV"])]
    )
    with pytest.raises(LAA3DError, match="No training box is of the classes"):
        build_detection_job(toys.make_tiny_recipe({"data.protocol": "laa3d"}), ds, pretrained=False)
