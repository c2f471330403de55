"""Adapters that PEFT knows nothing of, on a pretrained model."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from tests.support.training import VOCABULARY, alerts, batches, fit, language_model, loop, only_alert, with_lora


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.is_on = base, True
        self.down, self.up = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(inputs)) if self.is_on else self.base(inputs)


@pytest.fixture
def model(tmp_path):
    language_model().save_pretrained(tmp_path / "pretrained")
    return AutoModelForCausalLM.from_pretrained(tmp_path / "pretrained").train().requires_grad_(False)


def adapt(model):
    for layer in model.model.layers:
        layer.self_attn.v_proj = LowRank(layer.self_attn.v_proj)
    return [layer.self_attn.v_proj for layer in model.model.layers]


def test_a_frozen_random_factor_and_a_rebuilt_base_layer_are_sound(model):
    for adapter in adapt(model):
        adapter.down.requires_grad_(False)
        adapter.base.weight = nn.Parameter(adapter.base.weight.clone(), requires_grad=False)
    assert not alerts(loop(model))


def test_a_frozen_copy_of_a_loaded_layer_is_sound(model):
    model.model.layers[1].mlp = copy.deepcopy(model.model.layers[0].mlp)
    assert not alerts(loop(with_lora(model)))


def test_a_new_token_whose_vector_the_script_supplies_is_sound(model):
    def loss(batch):
        ids = batch["input_ids"].index_fill(1, torch.tensor(0), VOCABULARY)
        embedded = torch.where(ids[..., None] == VOCABULARY, whole.vector, model.get_input_embeddings()(ids))
        return model(inputs_embeds=embedded, labels=batch["labels"]).loss

    model.resize_token_embeddings(VOCABULARY + 1)
    whole = nn.ModuleDict({"text": model.requires_grad_(False)})
    whole.vector = nn.Parameter(torch.randn(16))
    whole.forward = loss
    assert not alerts(fit(whole, whole))


def test_merging_and_starting_afresh_is_sound(model):
    def restart(_):
        for adapter in adapters:
            adapter.base.weight.data += adapter.up.weight.data @ adapter.down.weight.data
            adapter.up.weight.data.zero_()

    adapters = adapt(model)
    assert not alerts(loop(model, between=restart))


def test_merged_for_an_evaluation_and_never_unmerged():
    def merge(_):
        for adapter in adapters:
            adapter.base.weight.data += adapter.up.weight.data @ adapter.down.weight.data

    model = language_model().requires_grad_(False)
    adapters = adapt(model)
    assert only_alert(loop(model, between=merge), "frozen-changed").step == 2


def test_left_switched_off_after_an_evaluation(model):
    def switch_off(step):
        for adapter in adapters:
            adapter.is_on = step < 2

    adapters = adapt(model)
    model.lm_head.requires_grad_(True)
    finding = only_alert(loop(model, data=batches(), between=switch_off), "adapter-bypassed")
    assert (finding.step, len(finding.parameters)) == (5, 4)
