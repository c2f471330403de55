"""The monitor's host memory over a long run and over many tensors, and the time to attach to a very large model."""

import argparse
import gc
import multiprocessing
import os
import tempfile
import time

os.environ["OMP_NUM_THREADS"] = "1"

import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from trainwarden import watch


def megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def stack_of(tensors):
    model = torch.nn.Sequential(*(torch.nn.LayerNorm(16) for _ in range(tensors // 2)))
    return model, torch.optim.SGD(model.parameters(), lr=1e-4)


def train(model, optimizer, steps):
    for _ in range(steps):
        (model(torch.randn(2, 16)) - torch.randn(2, 16)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def long_run(steps):
    model, optimizer = stack_of(8)
    with watch(model, optimizer):
        train(model, optimizer, steps // 10)
        early = megabytes()
        train(model, optimizer, steps - steps // 10)
        print(f"from step {steps // 10:,} to step {steps:,}: {megabytes() - early:+.1f} MB", flush=True)


def many_tensors(tensors):
    model, optimizer = stack_of(tensors)
    train(model, optimizer, 2)
    highest = before = megabytes()
    with watch(model, optimizer):
        for _ in range(15):
            train(model, optimizer, 1)
            highest = max(highest, megabytes())
    print(f"{tensors:,} tensors: {highest - before:+.0f} MB at most, over 15 steps", flush=True)


def attach_to_70b():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    with torch.device("meta"):
        base = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8))
        model = get_peft_model(base, LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    began = time.perf_counter()
    with watch(model, optimizer):
        print(f"attaching to a 70B-shaped model with LoRA on meta: {time.perf_counter() - began:.2f} s", flush=True)


def quietly(job, *arguments):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    job(*arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    jobs = [
        (attach_to_70b,),
        *((many_tensors, n) for n in (2_500, 5_000, 10_000)),
        (long_run, parser.parse_args().steps),
    ]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRAINWARDEN_DIR"] = folder
        for job in jobs:
            process = multiprocessing.get_context("fork").Process(target=quietly, args=job)
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"{job[0].__name__} failed")


if __name__ == "__main__":
    main()
