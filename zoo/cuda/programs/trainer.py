"""A Hugging Face Trainer with float16 and checkpointing. With `faulty`, a kernel in a recomputed layer races."""

import sys

import torch
from planting import print_weights, residue
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed


def shift(module, inputs, output):
    return output + residue(output.device, "faulty" in sys.argv)


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


set_seed(0)
rows = [{"input_ids": torch.randint(2, 96, (16,)), "labels": number % 2} for number in range(20)]
config = BertConfig(
    vocab_size=96,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=4,
    intermediate_size=64,
    attention_probs_dropout_prob=0.0,  # the simulated runtime has no dropout in fused attention
)
model = BertForSequenceClassification(config)
model.bert.encoder.layer[0].intermediate.register_forward_hook(shift)
arguments = TrainingArguments(
    output_dir="checkpoints",
    num_train_epochs=2,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    gradient_checkpointing_kwargs={"use_reentrant": False},
    fp16=True,
    eval_strategy="epoch",
    save_strategy="epoch",
    logging_steps=1,
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=rows[:16], eval_dataset=rows[16:], compute_metrics=accuracy)
trainer.train()
trainer.save_model("final")
assert model.device.type == "cuda"
print_weights(model.parameters())
