"""A Lightning fit and test, set up by Hydra, with a CSV logger and TensorBoard in Hydra's dated folder."""

import logging

import hydra
import lightning
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

log = logging.getLogger(__name__)


class Classifier(lightning.LightningModule):
    def __init__(self, width, learning_rate):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, 4))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, index):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]), prog_bar=True)

    def test_step(self, batch, index):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate)


def loader(seed, *, shuffle=False):
    rows = torch.from_numpy(np.random.default_rng(seed).normal(size=(32, 16))).float()
    return DataLoader(TensorDataset(rows, rows[:, :4].argmax(1)), batch_size=16, shuffle=shuffle)


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(config):
    lightning.seed_everything(config.seed)
    model = Classifier(config.width, config.learning_rate)
    trainer = hydra.utils.instantiate(config.trainer, _convert_="all")
    trainer.fit(model, loader(1, shuffle=True), loader(2))
    log.info("best checkpoint: %s", trainer.checkpoint_callback.best_model_path)
    log.info("test: %s", trainer.test(model, loader(3), ckpt_path="best"))


if __name__ == "__main__":
    main()
