"""Hugging Face's Trainer on a tiny Llama, with a learned softmax temperature.

With --fault the temperature is outside the model that DDP wraps, so each rank learns its own.
With `--fault tokens` each rank divides by its own count of tokens.
"""

import argparse
import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--fault", nargs="?", const="outside", choices=["outside", "tokens"])
args = parser.parse_args()
VOCAB, LENGTH = 128, 16


def examples(count):
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        ids = torch.randint(1, VOCAB, (LENGTH,), generator=generator)
        mask = torch.arange(LENGTH) < torch.randint(4, LENGTH + 1, (), generator=generator)
        yield {
            "input_ids": ids * mask,
            "attention_mask": mask.long(),
            "labels": ids.masked_fill(~mask, -100),
        }


class TemperedTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:]
        outputs = model(**inputs)
        logits = outputs.logits[:, :-1]
        if args.fault == "outside":
            logits = logits / log_temperature.exp()
        total = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        if args.fault == "tokens":
            loss = total / (labels != -100).sum()
        else:
            loss = total * self.accelerator.num_processes / num_items_in_batch
        return (loss, outputs) if return_outputs else loss


set_seed(0)
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
)
log_temperature = nn.Parameter(torch.full((), 0.1))
parameters = list(model.parameters())
if args.fault == "outside":
    parameters.append(log_temperature)
else:
    model.lm_head.log_temperature = log_temperature
    model.lm_head.register_forward_hook(lambda head, _, out: out / head.log_temperature.exp())
    parameters = list(model.parameters())

with tempfile.TemporaryDirectory() as folder:
    trainer = TemperedTrainer(
        model=model,
        args=TrainingArguments(
            output_dir=folder,
            max_steps=3,
            per_device_train_batch_size=2,
            bf16=True,
            ddp_backend="nccl",
            ddp_find_unused_parameters=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=list(examples(32)),
        optimizers=(torch.optim.AdamW(parameters, lr=1e-2), None),
    )
    trainer.train()
print(f"rank {trainer.args.process_index}: log_temperature {log_temperature.item():.6f}")
trainer.accelerator.end_training()
