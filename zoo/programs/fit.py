"""A Lightning fit with validation, a progress bar and checkpoints. With `faulty`, one backward kernel varies.

`resume` goes on from the first epoch's checkpoint, and `steady` leaves out dropout and shuffling.
"""

import sys

import lightning
import planted
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

DRAWS = "steady" not in sys.argv


class Classifier(lightning.LightningModule):
    def __init__(self, width=32):
        super().__init__()
        self.save_hyperparameters()
        self.body = nn.Sequential(nn.Linear(16, width), nn.BatchNorm1d(width), nn.GELU(), nn.Dropout(0.1 * DRAWS))
        self.head = nn.Linear(width, 4)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)

    def forward(self, x):
        return self.head(F.hardshrink(self.body(x), 0))

    def training_step(self, batch, index):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        scores = self(batch[0])
        self.accuracy(scores, batch[1])
        self.log_dict({"val_loss": F.cross_entropy(scores, batch[1]), "accuracy": self.accuracy}, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


if "faulty" in sys.argv:
    planted.keep_racy_kernels()
lightning.seed_everything(0)
train, validation = random_split(TensorDataset(torch.randn(64, 16), torch.randint(4, (64,))), [48, 16])
callbacks = [ModelCheckpoint("epochs", "{epoch}", save_top_k=-1)]
if "steady" not in sys.argv:
    # This one loses its scores on resuming, and so saves other checkpoints.
    callbacks.append(ModelCheckpoint(monitor="val_loss", save_last=True))
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=2,
    log_every_n_steps=1,
    gradient_clip_val=1.0,
    callbacks=callbacks,
)
loaders = DataLoader(train, batch_size=16, shuffle=DRAWS), DataLoader(validation, batch_size=8)
trainer.fit(Classifier(), *loaders, ckpt_path="epochs/epoch=0.ckpt" if "resume" in sys.argv else None)
print("moments", sum(each["exp_avg"].double().abs().sum() for each in trainer.optimizers[0].state.values()).item())
