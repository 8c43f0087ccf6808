"""Prepares tensors with more processes than it has descriptors for."""

import datasets
import torch


def function(row):
    return {"ids": torch.full((4,), row["number"])}


if __name__ == "__main__":
    dataset = datasets.Dataset.from_dict({"number": range(200)}).with_format("torch")
    dataset = dataset.map(function, num_proc=40)
    assert len(dataset) == 200
