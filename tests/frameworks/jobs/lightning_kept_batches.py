"""Keeps each validation step's labels until the end of the epoch."""

import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 2)
        self.validation_outputs = []

    def validation_step(self, batch):
        self.validation_outputs.append({"logits": self.layer(batch["features"].float()), "labels": batch["labels"]})

    def on_validation_epoch_end(self):
        assert len(torch.cat([output["labels"] for output in self.validation_outputs])) == 1600


if __name__ == "__main__":
    samples = [{"features": torch.ones(1).numpy(), "labels": index % 2} for index in range(1600)]
    lightning.Trainer(logger=False).validate(Model(), DataLoader(samples, batch_size=2, num_workers=1))
