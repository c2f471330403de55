"""A script that knows nothing of trainwarden: 4-bit Qwen2 with fp32 biases among bf16 weights, under FSDP1."""

import sys

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments


class CpuFsdpTrainer(Trainer):
    """FSDP runs on a CPU, but Accelerate would choose DDP there."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        for state in (PartialState(), self.accelerator.state):
            state.distributed_type, state.device = DistributedType.FSDP, torch.device("cpu")
        self.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
        self.is_fsdp_enabled = True


half = torch.bfloat16
four_bit = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=half, bnb_4bit_quant_storage=half)
base = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=half, quantization_config=four_bit)
for layer in base.model.layers:
    layer.self_attn.q_proj.bias.data = layer.self_attn.q_proj.bias.data.float()
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM"), autocast_adapter_dtype=False)
fsdp = {"version": 1, "use_orig_params": False, "sync_module_states": False}
arguments = TrainingArguments("output", use_cpu=True, report_to="none", fsdp=True, fsdp_config=fsdp)
CpuFsdpTrainer(model, arguments, train_dataset=[{"input_ids": [2, 3, 4], "labels": [2, 3, 4]}] * 8).train()
