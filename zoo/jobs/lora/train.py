"""Trains a LoRA adapter with PEFT, which keeps the names of the adapted layers in a set."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

torch.manual_seed(0)
model = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), LoraConfig(r=2, target_modules=LAYERS))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for ids in torch.randint(20, (2, 4, 8)):
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.6f}")
model.save_pretrained("adapter")
