"""Probes know torch, PEFT and the trainer. They observe, fill in snapshots, and decide nothing."""
