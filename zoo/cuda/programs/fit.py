"""A Lightning fit in mixed precision. With `faulty`, the noise that it adds to a batch on the device is unseeded."""

import sys

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from planting import noise, print_weights
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Classifier(lightning.LightningModule):
    def __init__(self, width=32):
        super().__init__()
        self.save_hyperparameters()
        self.body = nn.Sequential(nn.Linear(16, width), nn.BatchNorm1d(width), nn.GELU(), nn.Dropout(0.1))
        self.head = nn.Linear(width, 4)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, index):
        x = batch[0] + noise(batch[0], "faulty" in sys.argv)
        loss = F.cross_entropy(self(x), batch[1])
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        scores = self(batch[0])
        self.accuracy(scores, batch[1])
        self.log_dict({"val_loss": F.cross_entropy(scores, batch[1]), "accuracy": self.accuracy}, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


lightning.seed_everything(0)
train, validation = random_split(TensorDataset(torch.randn(64, 16), torch.randint(4, (64,))), [48, 16])
trainer = lightning.Trainer(
    accelerator="cuda",
    devices=1,
    precision="16-mixed",
    max_epochs=2,
    log_every_n_steps=1,
    gradient_clip_val=1.0,
    logger=lightning.pytorch.loggers.CSVLogger("logs"),
    callbacks=[ModelCheckpoint(monitor="val_loss", save_last=True)],
)
model = Classifier()
trainer.fit(model, DataLoader(train, batch_size=16, shuffle=True, pin_memory=True), DataLoader(validation, 8))
print_weights(model.parameters())
