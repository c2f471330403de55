"""What the monitor costs a training step, in process CPU time.

The variants run as separate processes, pinned to one core, and take their steps in turn, so that whatever else the
machine does falls on all alike. Each is compared with a process that has no monitor; the control is a second such one.
"""

import argparse
import ctypes
import multiprocessing
import os
import random
import statistics
import tempfile
import time

os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_SILENT="true")

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import trainwarden

WARM_UP = 10
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size", "num_attention_heads")
# Sizes, key-value heads, steps, and the highest ratio allowed. The first is the shape of SmolLM2-135M.
MODELS = {
    "135M": ((30, 576, 1536, 49152, 9), 3, 60, 1.01),
    "4-layer": ((4, 192, 768, 64, 4), 4, 300, 1.03),
    "2-layer": ((2, 128, 512, 64, 4), 4, 300, 1.05),
}


def build(name):
    sizes, kv_heads, steps, _ = MODELS[name]
    torch.manual_seed(0)
    config = LlamaConfig(**dict(zip(SIZES, sizes, strict=True)), num_key_value_heads=kv_heads, tie_word_embeddings=True)
    model = get_peft_model(
        LlamaForCausalLM(config), LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    ids = torch.randint(3, config.vocab_size, (4 * steps, 64))
    return model, [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row} for row in ids]


def under_trainer(model, rows, monitored, step_done):
    class Turns(TrainerCallback):
        def on_step_end(self, *_, **__):
            step_done()

    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    args = TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=1, **quiet)
    trainer = Trainer(model, args, train_dataset=rows, callbacks=[trainwarden.MonitorCallback()] if monitored else [])
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Turns())
    trainer.train()


def in_a_loop(model, rows, monitored, step_done):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-5)
    monitor = trainwarden.watch(model.train(), optimizer) if monitored else None
    for batch in torch.utils.data.DataLoader(rows, batch_size=4):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step_done()
    if monitor:
        monitor.close()


def contestant(variant, model, rows, train, pipe):
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    if variant == "wandb.watch":
        import wandb

        wandb.init()
        # Every step, as ours; at its default of one step in 1,000 it cannot see a fault within three.
        wandb.watch(model, log="gradients", log_freq=1)

    def step_done():
        if variant == "wandb.watch":
            wandb.log({})
        pipe.send(time.process_time())
        pipe.recv()

    step_done()
    train(model, rows, variant == "trainwarden", step_done)
    if variant == "wandb.watch":
        wandb.teardown()


def one_round(name, variants, train):
    """For each variant, its CPU seconds up to the end of the warm-up, and from there on."""
    model, rows = build(name)
    fork, clocks, running = multiprocessing.get_context("fork"), {}, {}
    for variant in variants:
        ours, theirs = fork.Pipe()
        process = fork.Process(target=contestant, args=(variant, model, rows, train, theirs))
        process.start()
        theirs.close()
        running[variant], clocks[variant] = (process, ours), [ours.recv()]
    for _ in range(MODELS[name][2]):
        # Shuffled, since a step is slower after one that has left work to a background process.
        for variant in random.sample(variants, len(variants)):
            running[variant][1].send(None)
            clocks[variant].append(running[variant][1].recv())
    for process, pipe in running.values():
        pipe.send(None)
        process.join()
    return {variant: (clock[WARM_UP] - clock[0], clock[-1] - clock[WARM_UP]) for variant, clock in clocks.items()}


def steady_the_heap():
    """Whether glibc hands freed memory back turns on where the last small object lies, and moves a step by 2%."""
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--against", nargs="*", default=["control", "wandb.watch"], choices=["control", "wandb.watch"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--loop", action="store_true", help="a plain loop under watch(), in place of Trainer")
    options = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    steady_the_heap()
    # Loaded before the fork, as a script does before it trains.
    trainwarden.MonitorCallback(), trainwarden.watch
    variants, met = ["none", "trainwarden", *options.against], True
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["TRAINWARDEN_DIR"] = folder
        for name in options.models:
            train = in_a_loop if options.loop else under_trainer
            rounds = [one_round(name, variants, train) for _ in range(options.rounds)]
            step = statistics.median(each["none"][1] for each in rounds) / (MODELS[name][2] - WARM_UP)
            start = statistics.median(each["trainwarden"][0] - each["none"][0] for each in rounds)
            print(f"{name}: a step takes {step * 1000:.0f} ms; the first ten cost {start:.2f} s more", end="")
            print(f" (at most {2 * step + 0.5:.2f})")
            for variant in variants[1:]:
                ratios = sorted(each[variant][1] / each["none"][1] for each in rounds)
                median = statistics.median(ratios)
                limit = f", at most {MODELS[name][3]}" if variant == "trainwarden" else ""
                print(f"  {variant:12} {median:.3f}x ({ratios[0]:.3f} to {ratios[-1]:.3f}){limit}", flush=True)
                met &= variant != "trainwarden" or (median <= MODELS[name][3] and start <= 2 * step + 0.5)
    raise SystemExit(0 if met else 1)


if __name__ == "__main__":
    main()
