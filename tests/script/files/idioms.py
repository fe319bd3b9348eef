"""Ways to save and resume. Each asserts what it would see under torchrun."""

import bz2
import glob
import io
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

STATE = {"step": torch.tensor([7])}


def rotate():
    torch.save(STATE, "last.tmp")
    os.fsync(os.open("last.tmp", os.O_RDONLY))
    os.replace("last.pt", "previous.pt")
    os.replace("last.tmp", "last.pt")
    assert Path("previous.pt").read_text() == "precious"
    assert sorted(glob.glob("*.pt")) == ["last.pt", "previous.pt"]
    assert torch.load("last.pt", mmap=True)["step"] == 7


def swap_folders():
    os.makedirs("next/deep")
    save_file(STATE, "next/deep/model.safetensors")
    Tokenizer(models.BPE()).save("next/tokenizer.json")
    os.rename("current", "old")
    Path("next").rename("current")
    shutil.copytree("old", "copy")
    shutil.rmtree("old")
    assert [str(each) for each in Path().rglob("*.safetensors")] == [
        "current/deep/model.safetensors"
    ]
    assert [files for _, _, files in os.walk("copy")] == [[], ["model.bin"]]
    assert load_file("current/deep/model.safetensors")["step"] == 7
    assert Tokenizer.from_file("current/tokenizer.json").get_vocab_size() == 0


def link():
    os.symlink("current/deep", "latest")
    os.link("last.pt", "best.ckpt")
    os.remove("last.pt")
    assert os.path.realpath("latest") == os.path.abspath("current/deep")
    assert load_file("latest/model.safetensors")["step"] == torch.load("best.ckpt")["step"]


def write_in_other_ways():
    with open("log.txt", "a") as log:
        log.write(" and more")
    assert (log.name, Path("log.txt").read_text()) == ("log.txt", "precious and more")
    np.save("array.npy", np.arange(3))
    np.load("array.npy", mmap_mode="r+")[0] = 5
    assert np.load("array.npy").tolist() == [5, 1, 2]
    io.FileIO("raw", "w").close()
    bz2.open("packed.bz2", "w").close()
    with tarfile.open("all.tar", "w") as archive:
        archive.add("copy")
    sqlite3.connect("current/runs.db").execute("create table runs (loss)")
    with tempfile.NamedTemporaryFile(dir="current") as file:
        assert os.path.exists(file.name)
    assert not os.path.exists(file.name)


def use_temporary_files():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["touch", f"{folder}/made"], check=True)
        shutil.move(f"{folder}/made", "made")
    assert os.path.getsize("made") == 0


def work_in_a_new_folder():
    start = os.getcwd()
    os.mkdir("run")
    os.chdir("run")
    Path("config").write_text("x")
    assert (os.getcwd(), os.listdir(), os.path.exists("../log.txt")) == (
        f"{start}/run",
        ["config"],
        True,
    )
    os.chdir("..")


def save_in_workers():
    for method in ("fork", "spawn"):
        context = multiprocessing.get_context(method)
        worker = context.Process(target=torch.save, args=[method, "log.txt"])
        worker.start()
        worker.join()
        assert torch.load("log.txt") == method


def main():
    dist.init_process_group("gloo")
    assert Path("last.pt").read_text() == "precious" and not os.path.exists("best.ckpt")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    if dist.get_rank() == 0:
        for idiom in (rotate, swap_folders, link, write_in_other_ways):
            idiom()
        use_temporary_files()
        work_in_a_new_folder()
        if "--workers" in sys.argv:
            save_in_workers()
    dist.barrier()
    assert torch.load("best.ckpt")["step"] == 7 and not os.path.exists("last.pt")

    dcp.save({"model": model.state_dict(), "epoch": 3}, checkpoint_id="sharded.tmp")
    if dist.get_rank() == 0:
        os.rename("sharded.tmp", "sharded")
    dist.barrier()
    state = {"model": model.state_dict(), "epoch": 0}
    dcp.load(state, checkpoint_id="sharded")
    assert state["epoch"] == 3

    batch = torch.arange(16.0).view(4, 4).chunk(dist.get_world_size())[dist.get_rank()]
    model(batch).square().mean().backward()
    torch.optim.SGD(model.parameters()).step()


if __name__ == "__main__":
    main()
