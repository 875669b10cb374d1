"""Every path that a manifest names gets to where it is needed: a pod, a local run, or the manifest that extends it."""

import gzip
import shutil

import pytest

from kubectl_nrl.launch.local_paths import LocalPaths, cluster_errors
from kubectl_nrl.launch.snapshot import create_archive
from kubectl_nrl.local import code_snapshot
from kubectl_nrl.manifest.loading import load
from nrl_api.code_delivery.code_fetch import unpack_snapshot
from nrl_api.errors import UserError
from nrl_api.protocol.job_config import JobConfig
from nrl_api.storage.code_folder import CodeFolder
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.readers import sources
from tests.support.code_sources import fill
from tests.support.common import manifest, write_manifest

ROW = '{"question": "a", "answer": "1"}\n'
EVALUATE = {"mode": "evaluate", "data": {"eval": [{"path": "org/data"}]}}
FILES = {"mode": "generate", "buffer": {"kind": "files", "path": "replies"}}


@pytest.fixture
def home(tmp_path):
    return fill(tmp_path / "my [project]", {"graders.py": "code"})


def load_run(home, **changes):
    document = manifest(rewards=[{"name": "math"}])
    document["spec"] |= changes
    return load(str(write_manifest(home / "run.yaml", document)))


def unpacked(run):
    archive = create_archive(run, run.folder.parent / "archive")
    folder = run.folder.parent / "pod"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    unpack_snapshot(archive.file, archive.digest, folder)
    return CodeFolder(folder)


def test_a_chat_template_is_in_the_snapshot_and_a_bases_is_found_from_another_folder(home):
    fill(home, {"chat.jinja": "{{ messages }}", "none": "", ".gitignore": "*.jinja"})
    run = load_run(home, model={"name": "org/model", "chatTemplate": "chat.jinja"})
    assert unpacked(run).copies["chat.jinja"].read_text() == "{{ messages }}"
    child = write_manifest(home.parent / "child.yaml", {"extends": f"{home.name}/run.yaml"})
    assert load(str(child)).run.spec.model.chat_template == f"./{home.name}/chat.jinja"
    assert not LocalPaths.of(load_run(home, model={"name": "org/model", "chatTemplate": "none"})).data
    assert load(str(child)).run.spec.model.chat_template == "none"


def test_a_pod_reads_the_rows_that_this_machine_does(home, monkeypatch):
    names = ["a/rows.jsonl", "a/p-1.jsonl", "a/in/p-2.jsonl", "b/train.jsonl", "b/test.jsonl", "c[1].jsonl"]
    names += ["../far/rows.jsonl", "../far/p-3.jsonl", "../farther/rows.jsonl"]
    fill(home, {name: ROW.replace('"a"', f'"{name}"') for name in names} | {".gitignore": "*.jsonl"})
    paths = ["a/rows.jsonl", "a/**/p-*.jsonl", "b", "c[1].jsonl", "../far/p-*", f"{home.parent}/farther/rows.jsonl"]
    data = {
        "mixture": [{"name": f"set{index}", "path": path} for index, path in enumerate(paths)],
        "warmUp": {"path": "../far/rows.jsonl"},
        "eval": [{"path": "b", "split": "test"}],
    }
    run = load_run(home, data=data, warmUp={"steps": 1})

    def rows(snapshot):
        sets = run.run.spec.data.sets.items()
        tables = [sources.read(source, field, snapshot.copy_of(source), None) for field, source in sets]
        return {table.locate(index): row for table in tables for index, row in enumerate(table.rows)}

    monkeypatch.chdir(home)
    expected = rows(CodeSnapshot())
    folder = unpacked(run)
    monkeypatch.chdir(folder.path)
    for original in (home, home.parent / "far", home.parent / "farther"):
        shutil.rmtree(original)
    assert rows(CodeSnapshot(copies=folder.copies)) == expected
    assert len(expected) == len(names)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("sets/seeing.jsonl", {"../pictures/a.png"}),
        ("sets/seeing.*", {"../pictures/a.png"}),
        ("sets/packed.gz", {"../pictures/a.png"}),
        ("sets/blind.jsonl", set()),
        ("../far", {"in/b.png"}),
        ("../far/rows.jsonl", set()),
    ],
)
def test_images_travel_from_a_named_folder_or_the_project(home, path, expected):
    seeing = '{"question": "a", "image": "a.PNG"}'
    files = {"sets/seeing.jsonl": seeing, "sets/packed.gz": gzip.compress(seeing.encode()), "sets/blind.jsonl": ROW}
    images = ["../pictures/a.png", "../ignored/c.png"]
    fill(home, files | {"../far/rows.jsonl": seeing, "../far/in/b.png": "", ".gitignore": "ignored"})
    fill(home / "sets", dict.fromkeys(images, ""))
    run = load_run(home, data={"train": {"path": path}})
    start = sources.read(run.run.spec.data.train, "train", unpacked(run).copies[path], None).folder_of(0)
    assert {name for name in (*images, "in/b.png") if (start / name).exists()} == expected


def test_data_that_cannot_be_packed_is_refused(home):
    (home / "set").mkdir()
    with pytest.raises(UserError, match=r"spec.data.train.path: .*set is no file, and holds none"):
        unpacked(load_run(home, data={"train": {"path": "set"}}))
    (home / "set/a.jsonl").symlink_to("gone")
    with pytest.raises(UserError, match=r"spec.data.train.path: cannot read .*a.jsonl"):
        unpacked(load_run(home, data={"train": {"path": "set"}}))


@pytest.mark.parametrize(
    "changes",
    [
        {"workflow": {"name": "graders:play"}},
        {"algorithm": {"advantage": "graders:advantage"}},
        {"data": {"train": {"path": "org/a"}, "eval": [{"path": "org/b", "rewards": [{"name": "graders:f"}]}]}},
    ],
)
def test_any_function_brings_the_project_and_cannot_stay_beside_a_base(home, changes):
    assert LocalPaths.of(load_run(home)).uses_project is False
    assert LocalPaths.of(load_run(home, **changes)).uses_project is True
    with pytest.raises(UserError, match=r"run.yaml:\d+: spec.(workflow|algorithm|data).* graders is beside a base"):
        load_child(home)


def load_child(home):
    return load(str(fill(home.parent / "mine", {"child.yaml": f"extends: ../{home.name}/run.yaml"}) / "child.yaml"))


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"algorithm": {"name": "ppo", "critic": {"model": "kept"}}}, "algorithm.critic.model"),
        (EVALUATE | {"evaluation": {"run": "kept"}}, "evaluation.run"),
        (FILES, "buffer.path"),
        ({"auxiliaryModels": [{"name": "judge", "model": "kept"}]}, "auxiliaryModels[0].model"),
    ],
)
def test_what_no_snapshot_holds_stays_where_its_manifest_means_it(home, changes, field):
    fill(home, {"kept/config.json": "{}"})
    run = load_run(home, **changes, storage={"claimName": "a"}, rewards=[{"name": "graders:f"}])
    assert [error.partition(":")[0] for error in cluster_errors(run)] == [f"spec.{field}"]
    fill(home, {"replies/1.json": "{}"})
    code_snapshot.update(run, directory := RunDirectory(home / "out"), new_code=False)
    assert len({"kept", "replies"} & {path.name for path in (directory.code / "project").iterdir()}) == 1

    shutil.rmtree(home / "replies")
    load_run(home, **changes)
    value = load_child(home).run.spec.document()
    for key in field.replace("[0]", ".0").split("."):
        value = value[int(key) if key.isdigit() else key]
    assert value in (f"../{home.name}/kept", f"../{home.name}/replies")


@pytest.mark.parametrize("path", ["/workspace/replies", "s3://bucket/replies"])
def test_a_buffer_that_pods_reach_is_no_error(home, path):
    run = load_run(home, mode="generate", buffer={"kind": "files", "path": path}, storage={"claimName": "a"})
    assert cluster_errors(run) == []


def test_every_data_set_of_a_base_is_found_from_another_folder(home):
    fill(home, {"a/p-1.csv": "question\na", "b.csv": "question\nb"})
    paths = ["a/p-*.csv", "b.csv", "org/data"]
    mixture = [{"name": f"set{index}", "path": path} for index, path in enumerate(paths)]
    load_run(home, data={"mixture": mixture, "eval": [{"path": "a"}]})
    run = load_child(home)
    assert run.run.spec.data.mixture[2].path == "org/data"
    file_names = [[file.name for file in data.files().values()] for data in LocalPaths.of(run).data.values()]
    assert file_names == [["p-1.csv"], ["b.csv"], ["p-1.csv"]]


def test_a_resumed_local_run_takes_new_code_when_it_names_another_function(home):
    directory = RunDirectory(home / "out")
    for content, name, expected in (("old", "f", "old"), ("new", "f", "old"), ("new", "g", "new")):
        run = load_run(fill(home, {"graders.py": content}), algorithm={"advantage": f"graders:{name}"})
        code_snapshot.update(run, directory, new_code=False)
        job_config = JobConfig(name="a", attempt=1, spec=run.run.spec, run_directory="", channel="", door="")
        directory.write_record(job_config.record({}, {}))
        fill(home, {"out/checkpoints/step-1/manifest.json": ""})
        assert (directory.code / "project/graders.py").read_text() == expected
