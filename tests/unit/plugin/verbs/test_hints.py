"""Messages that point the way."""

from tests.support.common import manifest, write_manifest


def test_a_wrong_flag_points_to_the_verbs_own_help(nrl):
    assert nrl("resume", "demo", "--sett=a=b")[2].endswith("see kubectl nrl resume --help\n")
    assert nrl("resum", "demo")[2].endswith("see kubectl nrl --help\n")


def test_data_says_that_a_model_is_on_the_cluster(nrl, tmp_path):
    file = write_manifest(tmp_path / "run.yaml", manifest(model={"name": "/workspace/no-such-model"}))
    assert "is a path on the cluster" in nrl("data", "-f", file)[2]
    from_run = ("--set=model.name=null", "--set=model.fromRun.name=sft")
    for verb in ("data", "rehearse"):
        assert "--set model.fromRun=null --set model.name=NAME" in nrl(verb, "-f", file, *from_run)[2]


def test_render_says_when_its_memory_is_only_a_default(nrl, tmp_path):
    file = write_manifest(tmp_path / "run.yaml", manifest(cluster={"trainer": {"gpus": 8}}))
    assert nrl("render", "-f", file)[1].startswith("# The memory that the worker pods request here is only a default")
    assert nrl("render", "-f", file, "--set=cluster.trainer.memory=1Ti")[1].startswith("apiVersion")
