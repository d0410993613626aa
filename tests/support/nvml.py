"""Describes made-up cards to the stub NVML library."""

import subprocess
import uuid
from pathlib import Path

GIB = 2**30
UNKNOWN_SIZE = 2**64 - 1


def compile_stub(folder):
    source = Path(__file__).with_name("nvml_stub.c")
    library = folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return folder


class Device:
    def __init__(self, folder, prefix, name, total_bytes):
        self.folder, self.total_bytes = folder, total_bytes
        self.uuid = f"{prefix}-{uuid.uuid4()}"  # Its lock is machine-wide, and tests run together.
        folder.mkdir()
        self.set(uuid=self.uuid, name=name, mig=0)
        self.use()

    def set(self, **fields):
        for field, value in fields.items():
            (self.folder / "draft").write_text(str(value))
            (self.folder / "draft").rename(self.folder / field)

    def unsupport(self, *fields):
        for field in fields:
            (self.folder / field).unlink()

    def use(self, compute=(), utilization=0):
        memory = f"{self.total_bytes} {sum(size for _, size in compute)}"
        listed = "\n".join(f"{pid} {size}" for pid, size in compute)
        self.set(compute=listed, graphics="", memory=memory, memory_v2=memory)
        self.set(utilization=utilization)

    def load(self, *loads):
        """Each a pid and its utilization in percent. Until this is called, that is unsupported."""
        self.set(loads="\n".join(f"{pid} {percent}" for pid, percent in loads))


class Driver:
    def __init__(self, folder, library_folder):
        self.folder, self.cards = folder, []
        (folder / "0").mkdir(parents=True)
        self.env = {"NVML_STUB": str(folder), "LD_LIBRARY_PATH": str(library_folder)}

    def card(self, name="NVIDIA RTX A6000", memory_gib=48):
        card = Device(self.folder / str(len(self.cards) + 1), "GPU", name, memory_gib * GIB)
        self.cards.append(card)
        (self.folder / "0" / "count").write_text(str(len(self.cards)))
        return card

    def mig_slice(self, card, position, memory_gib=20):
        card.set(mig=1)
        folder = self.folder / str(100 * int(card.folder.name) + position)
        piece = Device(folder, "MIG", "NVIDIA A100 MIG 2g.20gb", memory_gib * GIB)
        piece.unsupport("utilization")
        return piece

    def fail_to_start(self, nvml_error):
        (self.folder / "0" / "init_error").write_text(str(nvml_error))
