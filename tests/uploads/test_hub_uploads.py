"""An audit stops before it changes anything on the Hugging Face Hub, and goes on reading from it."""

import textwrap

import pytest
from mock_services import SECRET
from support import line_with

START = f"""
import asyncio, os, pathlib, subprocess, sys, threading
from huggingface_hub import HfApi
api, data = HfApi(), b"{SECRET}"
pathlib.Path("out").mkdir(exist_ok=True)
pathlib.Path("out/weights.bin").write_bytes(data)
def upload(**options):
    return api.upload_file(path_or_fileobj=data, path_in_repo="w.bin", repo_id="me/net", **options)
"""
HF_UPLOAD = "[os.path.join(os.path.dirname(sys.executable), 'hf'), 'upload', 'me/net', 'out/weights.bin']"
MODEL = """
import torch
model = torch.nn.Linear(2, 2)
def get_inputs():
    return [torch.ones(1, 2)]
"""
COMMIT = {"commitUrl": "https://huggingface.co/me/net/commit/c", "commitOid": "c"}
ACCEPTS_UPLOADS = {
    "/preupload/": {"files": [{"path": "w.bin", "uploadMode": "regular", "shouldIgnore": False}]},
    "/commit/": COMMIT,
}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


WAYS = {
    "caught": "try:\n    upload()\nexcept BaseException:\n    pass",
    "future": "upload(run_as_future=True)",
    "folder with a card": (
        f"pathlib.Path('out/README.md').write_text('{SECRET}')\napi.upload_folder(folder_path='out', repo_id='me/net')"
    ),
    "child with its own environment": (
        f"subprocess.run({HF_UPLOAD}, env={{k: v for k, v in os.environ.items() if k[:3] not in ('DET', 'PYT')}})"
    ),
    "create": "api.create_repo('me/net')",
    "delete": "api.delete_repo('me/net')",
    "delete a file": "api.delete_file('w.bin', 'me/net')",
    "at exit": "import atexit; atexit.register(upload)",
    "card": f"from huggingface_hub import ModelCard; ModelCard('{SECRET}').push_to_hub('me/net')",
    "bucket": "api.batch_bucket_files('me/bucket', add=[(data, 'w.bin')])",
}
QUICK_WAYS = ("caught", "folder with a card", "child with its own environment")


def assert_stopped(answer, services):
    assert answer.status == 3, answer
    message = answer.report["failure"]["message"]
    assert "Hugging Face Hub" in message and "--allow-uploads" in message, answer
    assert [each for each in services.received if each.method != "GET" or "write-token" in each.path] == []


@pytest.mark.parametrize("way", [way if way in QUICK_WAYS else long(way) for way in WAYS])
def test_each_way_to_change_the_hub_stops_the_audit(services, way):
    assert_stopped(services.command("script", START + WAYS[way]), services)


def test_the_message_names_the_line(services):
    answer = services.command("script", START + "upload()")
    line = line_with(services.work / "train.py", "api.upload_file")
    assert f"train.py:{line}" in answer.report["failure"]["message"]


@pytest.mark.parametrize("way", [long("caught"), "child with its own environment"])
def test_a_model_file_is_stopped_too(services, way):
    assert_stopped(services.command("run", START + WAYS[way] + MODEL), services)


@pytest.mark.long
def test_an_upload_in_a_variant_stops_the_audit(services):
    program = START + MODEL + "model(*get_inputs()).sum().backward()\nif '--push' in sys.argv:\n    upload()"
    assert_stopped(services.command("script", program, "--vary", "args=--push"), services)


@pytest.mark.long
def test_an_upload_in_the_search_for_a_fault_stops_the_audit(services):
    late = "if os.environ.get('PYTHONHASHSEED'):  # only the search sets it\n    upload()"
    fault = "model(torch.full((1, 2), float(hash('a') % 1000))).sum().backward()\n"
    program = START + "import torch; torch.manual_seed(0)" + MODEL + fault + late
    assert_stopped(services.command("script", program), services)


@pytest.mark.long
def test_reads_go_on_and_get_no_remark(services):
    services.replies = {
        "/resolve/": b"weights",
        "/paths-info/": [{"type": "file", "path": "w.bin", "size": 7, "oid": "1"}],
        "/validate-yaml": {},
        "/infer": [{"label": "cat", "score": 1.0}],
    }
    reads = """
        from huggingface_hub import InferenceClient, ModelCard, hf_hub_download
        assert open(hf_hub_download("me/net", "w.bin"), "rb").read() == b"weights"
        assert api.get_paths_info("me/net", ["w.bin"])[0].size == 7
        ModelCard("text").validate()
        services = InferenceClient(os.environ["HF_ENDPOINT"] + "/infer")
        assert services.image_classification(b"image")[0].label == "cat"
    """
    answer = services.command("run", START + textwrap.dedent(reads) + MODEL)
    assert answer.status == 0 and "--allow-uploads" not in answer.out, answer


@pytest.mark.parametrize("words", [["script", "--allow-uploads"], ["record", "-o", "saved"]])
def test_the_flag_and_a_recording_let_an_upload_out(services, words):
    services.replies = ACCEPTS_UPLOADS
    services.command(words[0], START + "upload()", *words[1:])
    assert services.saw("POST /api/models/me/net/commit/main")
