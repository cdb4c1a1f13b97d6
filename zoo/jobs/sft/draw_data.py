"""Writes sums for the model to learn."""

import json
import random
from pathlib import Path

dice = random.Random(0)
pairs = [(dice.randrange(10), dice.randrange(10)) for _ in range(8)]
rows = [{"text": f"{first} + {second} = {first + second}"} for first, second in pairs]
Path("sums").mkdir(exist_ok=True)
Path("sums/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
