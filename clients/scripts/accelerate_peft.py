"""accelerate with PEFT: LoRA on a tiny Llama, with gradient accumulation and checkpointing.

With --fault the loop calls the unwrapped model, so DDP never averages the adapters' gradients.
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
args = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
set_seed(0)
config = LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=4,
    use_cache=False,
)
model = LlamaForCausalLM(config)
model.gradient_checkpointing_enable()
model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
loader = DataLoader(torch.randint(64, (24, 8)), batch_size=2, shuffle=True)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
forward = accelerator.unwrap_model(model) if args.fault else model

model.train()
for tokens in loader:
    with accelerator.accumulate(model):
        loss = forward(input_ids=tokens, labels=tokens).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
accelerator.print(f"loss {accelerator.gather(loss.detach()).mean().item():.4f}")
accelerator.end_training()
