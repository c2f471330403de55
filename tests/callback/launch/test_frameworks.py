"""What Axolotl, LLaMA-Factory and Unsloth do to a Trainer, each rebuilt here in a few lines. They are not installed."""

import inspect
import textwrap

import pytest
import torch
import transformers.trainer
from peft.tuners.lora import LoraLayer
from transformers import Trainer

from tests.callback.launch.conftest import summaries
from tests.support.training import alora_model, language_model, make_trainer, with_lora


def verdict(plan):
    (summary,) = summaries(plan)
    return summary.run.status, summary.run.last_step, [f.check for f in summary.findings if f.severity != "info"]


def test_methods_rebuilt_from_their_source_are_watched(attach, tmp_path, monkeypatch):
    plan = attach()
    for name in ("_inner_training_loop", "training_step"):
        source = textwrap.dedent(inspect.getsource(getattr(Trainer, name))).replace(f"def {name}", "def rebuilt", 1)
        namespace = dict(vars(transformers.trainer))
        exec(source, namespace)
        monkeypatch.setattr(Trainer, name, namespace["rebuilt"])
    make_trainer(tmp_path, alora_model(broken=True)).train()
    assert verdict(plan) == ("finished", 5, ["recompute-mismatch"])


def test_an_instances_own_training_step_may_split_the_batch_and_is_given_back(attach, tmp_path):
    plan, trainer = attach(), make_trainer(tmp_path)
    whole = trainer.training_step

    def in_halves(model, inputs, *args):
        halves = [{key: value.chunk(2)[half] for key, value in inputs.items()} for half in (0, 1)]
        return sum(whole(model, half, *args) for half in halves)

    trainer.training_step = in_halves
    trainer.train()
    assert verdict(plan) == ("finished", 5, [])
    assert trainer.training_step is in_halves


class FusedLora(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, a, b, loses_gradients):
        ctx.save_for_backward(x, weight, a, b)
        ctx.share = float(not loses_gradients)
        return x @ (weight + b @ a).T

    @staticmethod
    def backward(ctx, gradient):
        x, weight, a, b = ctx.saved_tensors
        outer = gradient.flatten(0, -2).T @ x.flatten(0, -2) * ctx.share
        return gradient @ (weight + b @ a), None, b.T @ outer, outer @ a.T, None


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x.detach().clone()
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            output = ctx.block(ctx.x.requires_grad_())
        output.backward(gradient)
        return None, ctx.x.grad


@pytest.mark.parametrize(("broken", "named"), [(False, []), (True, [("zero-gradient", 12)])])
def test_fused_kernels_under_a_checkpoint_of_their_own_are_judged_by_their_gradients(attach, tmp_path, broken, named):
    def fused(layer: LoraLayer, x):
        return FusedLora.apply(x, layer.weight, layer.lora_A.default.weight, layer.lora_B.default.weight, broken)

    def fuse(mlp):
        def block(x):
            return fused(mlp.down_proj, mlp.act_fn(fused(mlp.gate_proj, x)) * fused(mlp.up_proj, x))

        mlp.forward = lambda x: OwnCheckpoint.apply(block, x)

    plan, base = attach(), language_model()
    base.enable_input_require_grads()
    model = with_lora(base, target_modules=["gate_proj", "up_proj", "down_proj"])
    for layer in base.model.layers:
        fuse(layer.mlp)
    make_trainer(tmp_path, model).train()
    (summary,) = summaries(plan)
    assert [(f.check, len(f.parameters)) for f in summary.findings if f.severity != "info"] == named


def test_an_optimizer_that_steps_inside_the_backward_pass_raises_no_alert(attach, tmp_path):
    """Layer-wise GaLore and APOLLO: the Trainer is given a dummy, and no gradient outlives the backward pass."""
    plan, model = attach(), language_model()
    own = {parameter: torch.optim.AdamW([parameter], lr=3e-3) for parameter in model.parameters()}

    def update(parameter):
        own[parameter].step()
        own[parameter].zero_grad()

    for parameter in own:
        parameter.register_post_accumulate_grad_hook(update)
    trainer = make_trainer(tmp_path, model)
    trainer.optimizer = torch.optim.SGD([torch.zeros(1, 1)], lr=3e-3)
    trainer.train()
    assert verdict(plan) == ("finished", 5, [])


def test_a_trainer_that_trains_elsewhere_raises_no_alert(attach, tmp_path):
    class Remote(Trainer):
        def train(self):
            for event in ("on_train_begin", *("on_step_begin", "on_step_end") * 5, "on_train_end"):
                self.state.global_step += event == "on_step_end"
                getattr(self.callback_handler, event)(self.args, self.state, self.control)

    plan = attach()
    make_trainer(tmp_path, cls=Remote).train()
    assert verdict(plan) == ("finished", 5, [])
