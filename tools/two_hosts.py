"""Train with torchrun across two network namespaces, which stand for two hosts.

    sudo python tools/two_hosts.py

It needs Linux, root and iproute2. The namespaces are joined only to each other, and are removed at
the end. A language model must have the bytes of one trained by two ranks on one host. A
`ShardedHead` that is saved and resumed must equal one that trained without a break.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

HOSTS = {f"fewmax-{os.getpid()}-{n}": f"192.0.2.{n}" for n in (1, 2)}
LINK, TORCHRUN = "wire", [sys.executable, "-m", "torch.distributed.run"]
CLASSES, STEPS = 20_000, 200


def ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def two_hosts() -> Iterator[None]:
    with ExitStack() as stack:
        first, second = HOSTS
        for host in HOSTS:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
        ip("-n", first, "link", "add", LINK, "type", "veth", "peer", LINK, "netns", second)
        for host, address in HOSTS.items():
            ip("-n", host, "address", "add", f"{address}/24", "dev", LINK)
            ip("-n", host, "link", "set", LINK, "up")
            ip("-n", host, "link", "set", "lo", "up")
        yield


def run_on_both(folder: Path, *program: str) -> None:
    """One rank on each host. The second works in an empty folder of its own."""
    # Gloo would take the address of the machine's name, which is often the loopback's.
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1"}
    job = [*TORCHRUN, "--nnodes=2", f"--master-addr={next(iter(HOSTS.values()))}"]
    with tempfile.TemporaryDirectory() as empty:
        processes = [
            subprocess.Popen(
                ["ip", "netns", "exec", host, *job, f"--node-rank={rank}", *program],
                cwd=empty if rank else folder,
                env=environment,
            )
            for rank, host in enumerate(HOSTS)
        ]
        try:
            statuses = [process.wait(600) for process in processes]
        finally:
            for process in processes:
                process.terminate()
                process.wait()
        assert statuses == [0, 0], statuses
        assert not any(Path(empty).iterdir()), "the second host wrote files"


def bytes_sent() -> int:
    shown = ip("-n", next(iter(HOSTS)), "-json", "-stats", "link", "show", LINK)
    return json.loads(shown)[0]["stats64"]["tx"]["bytes"]


def check_language_model(folder: Path) -> None:
    rng = random.Random(0)
    starts = (rng.randrange(300) for _ in range(4000))
    lines = (" ".join(f"w{(start + 7 * n) % 300}" for n in range(8)) for start in starts)
    (folder / "text.txt").write_text("\n".join(lines))
    train = ["-m", "fewmax", "lm", "train", "text.txt", "--device=cpu", "--dim=32", "--epochs=2"]
    run_on_both(folder, *train, "--out=two")
    one_host = [*TORCHRUN, "--standalone", "--nproc-per-node=2", *train, "--out=one"]
    subprocess.run(one_host, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    one, two = ((folder / name / "model.safetensors").read_bytes() for name in ("one", "two"))
    assert one == two, "two hosts trained another model than one host"


def train_sharded_head(checkpoint: str) -> None:
    """A rank's program. Its first run saves halfway and goes on, and its second resumes."""
    import torch

    import fewmax
    from fewmax.distributed import DataParallel, ShardedHead, load, save

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    torch.manual_seed(0)
    head = ShardedHead(16, CLASSES, sampler=fewmax.samplers.Online(CLASSES, 128))
    encoder = torch.nn.Sequential(torch.nn.Embedding(500, 16, sparse=True), torch.nn.Linear(16, 16))
    model = torch.nn.ModuleDict({"encoder": encoder, "head": head})
    wrapped, optimizer = DataParallel(encoder), fewmax.optim.AdamW(model.parameters(), 0.02)
    first = load(model, checkpoint, optimizer) if Path(checkpoint).exists() else 0
    for step in range(first, STEPS):
        if step == STEPS // 2 and not first:
            save(model, checkpoint, optimizer, extra=step)
        torch.manual_seed(2 * step + rank)
        user = torch.randint(500, (64,))
        head(wrapped(user), 37 * user).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    user = torch.arange(500)
    loss = head.nll(encoder(user), 37 * user, reduction="mean").item()
    assert loss < 1, f"it has not learned: {loss}"
    if rank == 0:
        print(f"steps {first} to {STEPS}: exact loss {loss!r}")
        Path(f"from-{first}.loss").write_text(repr(loss))
    torch.distributed.destroy_process_group()


def check_sharded_head(folder: Path) -> None:
    for _ in range(2):
        run_on_both(folder, str(Path(__file__).resolve()), str(folder / "checkpoint"))
    unbroken, resumed = (path.read_text() for path in folder.glob("*.loss"))
    assert unbroken == resumed, "the resumed run differs"


def main() -> None:
    with two_hosts(), tempfile.TemporaryDirectory() as folder:
        for check in (check_language_model, check_sharded_head):
            before = bytes_sent()
            check(Path(folder))
            print(f"{check.__name__} passed; the first host sent {bytes_sent() - before:,} bytes")


if __name__ == "__main__":
    if "RANK" in os.environ:
        train_sharded_head(sys.argv[1])
    else:
        main()
