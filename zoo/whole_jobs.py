"""The whole jobs in `jobs/`, and what plain runs of them give: the answer that their audits are held against."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import support
import torch

FOLDER = Path(__file__).parent / "jobs"
HYDRA_DATE = re.compile(r"\d{4}-\d\d-\d\d/\d\d-\d\d-\d\d")
NUMBER = re.compile(rb"\d[\d.]*(e[-+]?\d+)?")
TEXT_SUFFIXES = (".csv", ".json", ".log", ".yaml")
EVENTS = "*/events.out.tfevents.*"


@dataclass(frozen=True)
class Seed:
    """The edit that takes one seed out, and the text of each line on which a finding is then right."""

    file: str
    seeded: str
    unseeded: str
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Job:
    name: str
    seed: Seed | None = None
    command: tuple[str, ...] = ("python", "train.py")
    # Files that were seen, by reading them, to hold times, rates, dated paths or addresses.
    labelled: tuple[str, ...] = ()
    listing: str | None = None  # a file that the library fills in the order of a set
    needs_base: bool = False

    def lay_out(self, scratch, *, seeded=True):
        """Returns a working folder that holds the job."""
        work = shutil.copytree(FOLDER / self.name, scratch / "work")
        if self.needs_base:
            make_base_model(work / "base")
        if not seeded:
            path = work / self.seed.file
            assert path.read_text().count(self.seed.seeded) == 1
            path.write_text(path.read_text().replace(self.seed.seeded, self.seed.unseeded))
        return work


JOBS = (
    Job(
        "lightning_hydra",
        Seed("train.py", "lightning.seed_everything(config.seed)", "pass", ("nn.Sequential",)),
        labelled=(EVENTS, "*.ckpt", "*/train.log", "*/hydra.yaml"),
    ),
    Job(
        "trainer",
        Seed("train.py", "set_seed(0)", "pass", ("model = Bert",)),
        labelled=(EVENTS, "*_results.json", "*/trainer_state.json"),
    ),
    # The command seeds itself before it draws, so the only seed to take out is that of its data.
    Job(
        "sft",
        Seed("draw_data.py", "random.Random(0)", "random.Random()", ("random.Random", "dice.randrange")),
        command=("sh", "job.sh"),
        labelled=(EVENTS,),
        listing="out/README.md",  # the tags of the model card
        needs_base=True,
    ),
    Job(
        "ppo",
        # The layers draw as they are built, and the actions and the order of samples as the model learns.
        Seed("train.py", 'device="cpu", seed=0', 'device="cpu"', ("model = PPO", "model.learn")),
        labelled=(EVENTS, "*/progress.*", "*monitor.csv", "*/ppo.zip"),
        listing="out/log/progress.csv",  # its columns
    ),
    Job("lora", listing="adapter/adapter_config.json", needs_base=True),
)


def make_base_model(folder):
    """Saves a tiny language model with its tokenizer, where a user would have downloaded one."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = ["<end>", "<unknown>", "+", "=", *map(str, range(20))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(words), eos_token_id=0, **sizes)).save_pretrained(folder)


def environment(scratch):
    """Libraries start with empty caches, and the commands are those of this interpreter."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return support.environment(scratch, PATH=path, HF_HOME=str(scratch / "cache" / "huggingface"))


def plain_run(job, scratch, hash_seed, *, seeded):
    """The bytes of each file that a run leaves. Of those with labels, only the words in text files are kept."""
    # Files hold absolute paths, so each run is made in the same place.
    place = scratch / "plain"
    work = job.lay_out(place, seeded=seeded)
    variables = environment(place) | {"PYTHONHASHSEED": str(hash_seed)}
    done = subprocess.run(job.command, cwd=work, env=variables, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    (place / "printed.txt").write_text(done.stdout + done.stderr)
    files = {}
    for path in filter(Path.is_file, work.rglob("*")):
        name = HYDRA_DATE.sub("DATE", str(path.relative_to(work)))
        if not any(fnmatch(name, pattern) for pattern in job.labelled):
            files[name] = path.read_bytes()
        elif path.suffix in TEXT_SUFFIXES:
            files[name] = NUMBER.sub(b"0", path.read_bytes())
    place.rename(scratch / f"plain{hash_seed}")
    return files


def differing_in_plain_runs(job, scratch, *, seeded=True):
    first, second = (plain_run(job, scratch, hash_seed, seeded=seeded) for hash_seed in (1, 2))
    return sorted(name for name in first | second if first.get(name) != second.get(name))
