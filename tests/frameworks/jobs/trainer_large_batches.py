"""Four workers prefetch eight batches of 12 MiB, which is more than /dev/shm holds."""

import time

import torch
from transformers import Trainer, TrainingArguments


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return {"pixel_values": torch.ones(3, 512, 512), "labels": index % 2}


class Model(torch.nn.Linear):
    def forward(self, pixel_values, labels):
        time.sleep(0.3)  # As in real training, the workers are faster than the model.
        return {"loss": torch.nn.functional.cross_entropy(super().forward(pixel_values.mean((2, 3))), labels)}


if __name__ == "__main__":
    arguments = TrainingArguments(
        "output", per_device_train_batch_size=4, dataloader_num_workers=4, num_train_epochs=1, save_strategy="no"
    )
    Trainer(Model(3, 2), arguments, train_dataset=Images()).train()
