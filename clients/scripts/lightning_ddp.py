"""Lightning with DDP: a classifier that keeps a moving average of its features.

With --fault that average, a frozen parameter, is updated from this rank's batch alone.
"""

import argparse
import os

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
args = parser.parse_args()


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1))
        self.head = nn.Linear(32, 4)
        self.center = nn.Parameter(torch.zeros(32), requires_grad=False)

    def training_step(self, batch, index):
        x, y = batch
        features = self.body(x)
        loss = F.cross_entropy(self.head(features - self.center), y)
        with torch.no_grad():
            mean = features.float().mean(0)
            if not args.fault:
                mean = self.trainer.strategy.reduce(mean, reduce_op="mean")
            self.center.lerp_(mean, 0.1)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW((p for p in self.parameters() if p.requires_grad), lr=1e-2)


L.seed_everything(0)
model = Classifier()
data = TensorDataset(torch.randn(64, 16), torch.randint(4, (64,)))
per_node = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = L.Trainer(
    accelerator="auto",
    devices=per_node,
    num_nodes=int(os.environ["WORLD_SIZE"]) // per_node,
    strategy="ddp",
    max_steps=3,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model, DataLoader(data, batch_size=4, shuffle=True))
print(f"rank {trainer.global_rank}: center sums to {model.center.sum().item():.6f}")
