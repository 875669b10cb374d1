"""`download --checkpoint`, on what the backends write. kubectl is a stand-in."""

import io
import os
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from kubectl_nrl.storage import safetensors_writer
from nrl_api.errors import UserError
from nrl_api.storage import dcp_reader, fs
from nrl_api.storage.dcp_reader import DcpChunk, DcpWeight
from nrl_trainer.backends.protocol import CheckpointContents
from tests.support.plugin.stored_runs import StandIn, contents, write_checkpoint
from tests.support.trainer.batches import groups, samples


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend", "layout", "axes"),
    [("llama", "megatron", {"tensor": 2}, {0, 1}), ("qwen3_moe", "fsdp", {}, {0})],
)
def test_a_sharded_checkpoint_becomes_a_model(world, model, tmp_path, monkeypatch, nrl, name, backend, layout, axes):
    trainer = world.trainer(model(name), 2, backend, layout)
    trainer.learn(samples(groups()))
    (written := tmp_path / "written").mkdir()
    trainer.save(written, CheckpointContents(updates=1))
    files = contents(written)
    expected = trainer.whole()
    corners = [chunk.offsets for weight in dcp_reader.list_weights(files[".metadata"]) for chunk in weight.chunks]
    assert {axis for corner in corners for axis, offset in enumerate(corner) if offset} == axes

    cluster = StandIn(tmp_path, monkeypatch)
    directory = cluster.run()
    write_checkpoint(directory, 1, files)
    for file, data in contents(model(name)).items():
        if not file.endswith(".safetensors"):
            fs.replace(directory.model_files / file, data)
    monkeypatch.setattr(safetensors_writer, "_MAX_FILE_BYTES", 10**9 if backend == "megatron" else 200_000)
    assert nrl("download", "demo", "--checkpoint", "best") == (
        0,
        "demo-step-1\n",
        "This is step 1 of demo, whose reward is 0\n",
    )
    assert cluster["sent"] < sum(map(len, files.values())) / 2  # Not Adam's moments.
    shards = list(Path("demo-step-1").glob("*.safetensors"))
    assert (len(shards) > 1) == (backend == "fsdp")
    downloaded = {key: weight for shard in shards for key, weight in load_file(shard).items()}
    torch.testing.assert_close(downloaded, expected, rtol=0, atol=0)
    loaded, remarks = AutoModelForCausalLM.from_pretrained("demo-step-1", output_loading_info=True)
    assert not any(remarks.values())
    assert loaded.model.embed_tokens.weight.equal(expected["model.embed_tokens.weight"])
    assert AutoTokenizer.from_pretrained("demo-step-1").chat_template

    chunk = max(dcp_reader.list_weights(files[".metadata"])[0].chunks, key=lambda chunk: chunk.length)
    data = bytearray(files[chunk.file])
    data[chunk.file_offset + chunk.length // 2] ^= 1
    (directory.checkpoints.folder(1) / chunk.file).write_bytes(data)
    assert "its checksum is wrong" in nrl("download", "demo", "--checkpoint", "1", "-o", "again")[2]
    assert [path.name for path in cluster.out.iterdir()] == ["demo-step-1"]


@given(st.lists(st.integers(1, 5), max_size=3), st.sampled_from(["float32", "bfloat16", "int64"]), st.randoms())
def test_shards_in_any_memory_order_make_the_weight(shape, dtype, random):
    full_weight = torch.arange(torch.Size(shape).numel()).reshape(shape).to(getattr(torch, dtype))
    shards = [((0,) * len(shape), full_weight)]
    for axis, size in enumerate(shape):
        cut = random.randrange(size)
        shards = [
            ((*corner[:axis], start, *corner[axis + 1 :]), shard.narrow(axis, start, length))
            for corner, shard in shards
            for start, length in ((0, cut), (cut, size - cut))
            if length
        ]
    weight = DcpWeight("w", dtype, tuple(shape), [])
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(safetensors_writer, "_MAX_SPAN_ELEMENTS", 4)
        files = safetensors_writer.SafetensorsWriter(Path(folder), [weight])
        for corner, shard in shards:
            order = random.sample(range(len(shape)), len(shape))
            permuted = shard.permute(order).contiguous().permute([order.index(axis) for axis in range(len(shape))])
            with tempfile.TemporaryFile() as saved:
                torch.save(random.choice([shard, permuted]), saved)
                files.write_chunk(weight, DcpChunk(corner, tuple(shard.shape), "file", 0, 0), saved)
        assert load_file(Path(folder, "model.safetensors"))["w"].equal(full_weight)


def test_what_a_pickle_names_is_not_run(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(Call(), saved := io.BytesIO())
    with pytest.raises(UserError, match="damaged"):
        dcp_reader.list_weights(pickle.dumps(Call()))
    with pytest.raises(UserError, match="damaged"):
        dcp_reader.chunk_layout(saved, DcpWeight("w", "float32", (), []), DcpChunk((), (), "file", 0, 0))
    assert not (tmp_path / "made").exists()
