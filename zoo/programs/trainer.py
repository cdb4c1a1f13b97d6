"""A Hugging Face Trainer with evaluation, logging and checkpoints. With `faulty`, its masking is unseeded.

`resume` goes on from the first epoch's checkpoint, and `unmasked` leaves out the masking, which no checkpoint holds.
"""

import sys

import numpy as np
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

set_seed(0)
masking = np.random.default_rng(None if "faulty" in sys.argv else 0)


def collate(rows):
    ids = torch.stack([row["input_ids"] for row in rows])
    hidden = masking.random(ids.shape) < (0 if "unmasked" in sys.argv else 0.3)
    return {
        "input_ids": ids.masked_fill(torch.from_numpy(hidden), 1),
        "labels": torch.tensor([row["labels"] for row in rows]),
    }


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


rows = [{"input_ids": torch.randint(2, 96, (16,)), "labels": number % 2} for number in range(24)]
config = BertConfig(vocab_size=96, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=64)
arguments = TrainingArguments(
    output_dir="checkpoints",
    num_train_epochs=2,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end="unmasked" not in sys.argv,
    logging_steps=1,
    report_to="none",
    use_cpu=True,
)
trainer = Trainer(
    BertForSequenceClassification(config),
    arguments,
    data_collator=collate,
    train_dataset=rows[:16],
    eval_dataset=rows[16:],
    compute_metrics=accuracy,
)
trainer.train(resume_from_checkpoint="checkpoints/checkpoint-2" if "resume" in sys.argv else None)
trainer.save_model("final")
print("moments", sum(each["exp_avg"].double().abs().sum() for each in trainer.optimizer.state.values()).item())
