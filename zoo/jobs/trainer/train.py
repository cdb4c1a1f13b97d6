"""A Hugging Face Trainer with its progress bar, logging, TensorBoard, checkpoints and saved metrics."""

import logging

import numpy as np
import transformers
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
transformers.logging.set_verbosity_info()
transformers.logging.enable_explicit_format()


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


tokens = np.random.default_rng(0).integers(2, 96, (24, 16)).tolist()
rows = [{"input_ids": ids, "labels": ids[0] % 2} for ids in tokens]
config = BertConfig(vocab_size=96, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=64)
set_seed(0)
model = BertForSequenceClassification(config)
arguments = TrainingArguments(
    output_dir="out",
    num_train_epochs=2,
    per_device_train_batch_size=8,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    logging_steps=1,
    report_to="tensorboard",
    use_cpu=True,
)
trainer = Trainer(model, arguments, train_dataset=rows[:16], eval_dataset=rows[16:], compute_metrics=accuracy)
for split, metrics in (("train", trainer.train().metrics), ("eval", trainer.evaluate())):
    trainer.log_metrics(split, metrics)
    trainer.save_metrics(split, metrics)
trainer.save_model()
trainer.save_state()
