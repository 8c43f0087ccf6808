"""Without eval_do_concat_batches, the Trainer keeps each batch's labels as the worker sent them."""

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, features, labels):
        logits = super().forward(features)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


if __name__ == "__main__":
    samples = [{"features": [0.5, 0.5], "labels": index % 2} for index in range(1600)]
    arguments = TrainingArguments(
        "output", per_device_eval_batch_size=2, dataloader_num_workers=1, eval_do_concat_batches=False
    )
    trainer = Trainer(Model(2, 2), arguments, compute_metrics=lambda result: {"batches": len(result.label_ids)})
    assert trainer.evaluate(samples)["eval_batches"] == 800
