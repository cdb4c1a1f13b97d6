"""W&B, MLflow and Comet run offline in an audit, and go on reading from their servers."""

import textwrap

import pytest
from mock_services import SECRET

pytestmark = pytest.mark.long

TRAIN = """
import os, torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 2)
def get_inputs():
    return [torch.ones(1, 2)]
loss = model(*get_inputs()).sum()
loss.backward()
def save(folder, run_id):
    os.makedirs(folder, exist_ok=True)
    torch.save({"weights": model.state_dict(), "run": run_id}, os.path.join(folder, "last.pt"))
    return os.path.join(folder, "last.pt")
"""
LOGGING = {
    "W&B": f"""
        import wandb
        assert wandb.login(key="b" * 40)
        run = wandb.init(project="{SECRET}", mode="online", dir="logs", settings=wandb.Settings(init_timeout=5))
        run.log({{"loss": loss.item()}})
        save(run.dir, run.id)
        artifact = run.log_artifact(save(os.path.join("out", run.name, run.id), run.id), name="net", type="model")
        run.link_artifact(artifact.wait(), "registry/net")
        print(run.id)
        run.finish()
    """,
    "MLflow": f"""
        import mlflow, random
        state = random.getstate()
        mlflow.set_tracking_uri(os.environ["HF_ENDPOINT"] + "/in-code")
        mlflow.set_experiment("nets")
        with mlflow.start_run() as run:
            mlflow.log_param("note", "{SECRET}")
            mlflow.log_metric("loss", loss.item())
            mlflow.log_artifact(save(os.path.join("out", run.info.run_id), run.info.run_id))
        client = mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
        client.set_tag(run.info.run_id, "note", "{SECRET}")
        assert client.get_run(run.info.run_id).data.params == {{"note": "{SECRET}"}}
        print(run.info.run_id)
    """,
    "Comet": f"""
        import comet_ml
        for begin in (comet_ml.Experiment, lambda key: comet_ml.start(api_key=key, online=True)):
            experiment = begin("key")
            experiment.log_parameter("note", "{SECRET}")
            experiment.log_model("net", save(os.path.join("out", experiment.get_key()), experiment.get_key()))
            experiment.log_artifact(comet_ml.Artifact("net", "model"))
            experiment.end()
    """,
}
FIRST_WRITES = {"W&B": "upsertBucket", "MLflow": "experiments/create", "Comet": "logger/add/run"}
VIEWER = {"data": {"viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}"}}}


def program(text):
    return TRAIN + textwrap.dedent(text)


def changes(services):
    return [each for each in services.received if each.method != "GET" and "/search" not in each.path]


@pytest.mark.parametrize("command", ["script", "run"])
@pytest.mark.parametrize("tracker", LOGGING)
def test_a_tracker_runs_offline_and_its_ids_fail_nothing(services, tracker, command):
    answer = services.command(command, program(LOGGING[tracker]))
    assert answer.status == 0, answer
    assert changes(services) == []
    assert any(f"{tracker} ran offline" in remark for remark in answer.report["remarks"])
    assert services.files() <= {"out", "logs"} and not any(services.work.glob("logs/*"))


@pytest.mark.parametrize("tracker", LOGGING)
def test_the_flag_lets_a_tracker_reach_its_server(services, tracker):
    services.replies = {"viewer": VIEWER, "isAlive": {"version": "9.0.0"}}
    answer = services.command("script", program(LOGGING[tracker]), "--allow-uploads")
    assert services.saw(FIRST_WRITES[tracker]), (answer, services.received)
    assert "ran offline" not in answer.out


def test_comet_prints_no_progress_of_an_offline_writer_that_the_program_did_not_ask_for(services):
    text = """
        import comet_ml, logging.handlers
        heard = logging.handlers.BufferingHandler(1000)
        logging.getLogger("comet_ml").addHandler(heard)
        comet_ml.Experiment("key").end()
        said = [record.getMessage() for record in heard.buffer if record.levelno >= logging.INFO]
        assert said and not any("saving offline stats" in text for text in said), said
    """
    answer = services.command("record", program(text), "--output", "recording")
    assert answer.status == 0, answer


def test_a_fault_beside_a_tracker_is_named(services):
    fault = "\nimport time\nmodel(torch.full((1, 2), time.time() % 1)).sum().backward()"
    answer = services.command("script", program(LOGGING["MLflow"]) + fault, "--quick")
    assert answer.status == 1, answer
    assert answer.brief("line") == [(len((program(LOGGING["MLflow"]) + fault).split("\n")),)]
    assert changes(services) == []


def test_trackers_that_log_to_no_server_get_no_remark(services):
    text = """
        import comet_ml, mlflow, wandb
        assert wandb.init(mode="disabled").disabled
        comet_ml.Experiment(disabled=True)
        mlflow.set_tracking_uri("own")
        mlflow.log_param("note", 1)
        assert os.path.isdir("own")
    """
    answer = services.command("run", program(text), MLFLOW_ALLOW_FILE_STORE="true")
    assert answer.status == 0 and "offline" not in answer.out, answer


def test_mlflow_reads_from_its_server_beside_what_the_run_has_logged(services):
    info = {
        "run_id": "a" * 32,
        "experiment_id": "7",
        "lifecycle_stage": "active",
        "status": "FINISHED",
        "artifact_uri": "mlflow-artifacts:/7/old",
    }
    old_run = {"info": info, "data": {"metrics": [{"key": "score", "value": 0.9}]}}
    version = {"name": "net", "version": "1", "source": "mlflow-artifacts:/7/old/net"}
    experiment = {"experiment": {"experiment_id": "7", "name": "nets", "lifecycle_stage": "active"}}
    services.replies = {
        "experiments/get": experiment,
        "runs/get": {"run": old_run},
        "runs/search": {"runs": [old_run]},
        "get-latest-versions": {"model_versions": [version]},
        "model-versions/get-download-uri": {"artifact_uri": version["source"]},
        "artifacts/7/old/net/w.bin": b"weights",
        "artifacts?path=7%2Fold%2Fnet%2Fw.bin": {},
        "artifacts?path=7%2Fold%2Fnet": {"files": [{"path": "w.bin", "is_dir": False}]},
    }
    text = f"""
        import mlflow
        from mlflow.artifacts import download_artifacts
        assert mlflow.set_experiment("nets").experiment_id == "7"
        with mlflow.start_run() as run:
            mlflow.log_metric("score", 0.5)
        found = mlflow.search_runs(order_by=["metrics.score DESC"], output_format="list")
        assert [each.data.metrics["score"] for each in found][:2] == [0.9, 0.5]

        assert int(mlflow.MlflowClient().create_model_version("net", run.info.artifact_uri).version) > 1
        assert open(download_artifacts("models:/net/1") + "/w.bin").read() == "weights"

        with mlflow.start_run("{info["run_id"]}"):
            mlflow.log_metric("score", 0.1)
            mlflow.log_text("{SECRET}", "note.txt")
            assert mlflow.artifacts.load_text(mlflow.get_artifact_uri("note.txt")) == "{SECRET}"
    """
    answer = services.command("script", program(text))
    assert answer.status == 0, answer
    assert [each for each in changes(services) if "/get-" not in each.path] == []


def test_a_variant_resumes_the_run_of_the_first_side(services):
    text = """
        import mlflow, pathlib, sys
        saved = pathlib.Path("run.txt")
        with mlflow.start_run(saved.read_text() if "--resume" in sys.argv else None) as run:
            saved.write_text(run.info.run_id)
    """
    answer = services.command("script", program(text), "--vary", "args=--resume")
    assert answer.status == 0 and changes(services) == [], answer


def test_wandb_answers_a_query_and_stops_a_change(services):
    services.replies = {"viewer": VIEWER}
    text = """
        import wandb
        assert wandb.Api().default_entity == "me"
        wandb.sweep({"method": "grid", "parameters": {"lr": {"values": [1]}}}, entity="me", project="nets")
    """
    answer = services.command("script", program(text))
    assert answer.status == 3 and "change anything on W&B" in answer.report["failure"]["message"], answer
    assert services.saw("viewer") and not services.saw("mutation")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("comet_ml.API().create_project('me', 'nets')", "change anything on Comet"),
        ("comet_ml.start().get_artifact('net')", "`get_artifact` at train.py"),
    ],
)
def test_comet_answers_a_query_and_stops_at_what_needs_it_online(services, call, words):
    services.replies = {"workspaces": {"workspaceNames": ["me"]}, "isAlive": {"version": "9.0.0"}}
    answer = services.command("script", program(f"import comet_ml\nassert comet_ml.API().get() == ['me']\n{call}"))
    message = answer.report["failure"]["message"]
    assert answer.status == 3 and words in message and "--allow-uploads" in message, answer
    assert changes(services) == []
