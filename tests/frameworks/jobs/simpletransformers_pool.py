"""Trains and evaluates a tiny random BERT. A pool of processes tokenizes the texts, in chunks of two."""

from pathlib import Path

import pandas
import transformers
from simpletransformers.classification import ClassificationModel

if __name__ == "__main__":
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "word"]
    config = transformers.BertConfig(len(words), 4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    transformers.BertForSequenceClassification(config).save_pretrained("tiny")
    Path("tiny/vocab.txt").write_text("\n".join(words))

    settings = {"process_count": 2, "multiprocessing_chunksize": 2, "max_seq_length": 4}
    model = ClassificationModel("bert", "tiny", use_cuda=False, args={**settings, "overwrite_output_dir": True})
    texts = pandas.DataFrame({"text": "word", "labels": [0, 1] * 400})
    model.train_model(texts)
    model.eval_model(texts)
