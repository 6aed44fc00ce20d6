"""A GPU's limits are the device's own, whether or not its architecture is listed."""

import json
from types import SimpleNamespace

import pytest
import torch

from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.kernels.gpu.runtime.targets import TARGETS, Target

KIB = 1024


@pytest.fixture
def install(monkeypatch):
    """Makes torch describe a card, with just the properties that its build has."""

    def describe(name, shared_memory, processors, warp_size):
        properties = SimpleNamespace(
            name="a card", multi_processor_count=processors, warp_size=warp_size
        )
        if is_amd := name.startswith("gfx"):
            properties.gcnArchName = f"{name}:sramecc+:xnack-"
            properties.shared_memory_per_block = shared_memory
        else:
            properties.major, properties.minor = divmod(int(name.removeprefix("sm_")), 10)
            properties.shared_memory_per_block = 48 * KIB
            properties.shared_memory_per_block_optin = shared_memory
        monkeypatch.setattr(torch.version, "hip", "7.0" if is_amd else None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
        targets._installed.cache_clear()
        return targets.target_of(torch.device("cuda", 0))

    yield describe
    for cached in (targets._installed, tiles.table, tiles.choose):
        cached.cache_clear()


L4 = "sm_89", 99 * KIB, 58, 32
CARDS = [
    L4,
    ("sm_86", 99 * KIB, 28, 32),
    ("sm_90", 227 * KIB, 114, 32),
    ("sm_120", 99 * KIB, 84, 32),
    ("sm_121", 99 * KIB, 48, 32),
    ("gfx90a", 64 * KIB, 104, 64),
    ("gfx950", 160 * KIB, 256, 64),
    ("gfx1100", 64 * KIB, 42, 32),
    ("gfx1151", 64 * KIB, 20, 32),
]


@pytest.mark.parametrize("card", CARDS)
def test_the_limits_are_the_devices(install, card):
    assert install(*card) == Target(*card, card="a card")


def test_work_is_split_for_the_cards_own_processors(install):
    shape = tiles.Shape("plain", torch.bfloat16, 16, 768, 8192)
    assert tiles.choose(TARGETS["sm_89"], shape).tile.splits == 2
    assert tiles.choose(install(*L4), shape).tile.splits == 1


@pytest.mark.parametrize(
    ("name", "relative"), [("sm_121", "sm_120"), ("gfx1151", "gfx1100"), ("gfx1200", "gfx1201")]
)
def test_an_unlisted_card_takes_its_relatives_tiles(install, name, relative):
    listed = TARGETS[relative]
    target = install(name, listed.shared_memory, 20, listed.warp_size)
    assert target.architecture == relative
    for form in ("plain", "gated", "4-bit"):
        shape = tiles.Shape(form, torch.bfloat16, 32, 256, 512)
        assert tiles.candidates(target, shape) == tiles.candidates(listed, shape)


@pytest.mark.parametrize("card", [L4, ("gfx1100", 64 * KIB, 48, 32)])
def test_a_table_of_the_first_release_still_applies(install, monkeypatch, tmp_path, card):
    tile = {"block_n": 32, "step_bytes": 256, "warps": 4, "stages": 4, "splits": 2}
    shapes = {"plain bfloat16 M<=16 N=2048 K=8192": {"tile": tile, "library_wins": True}}
    (tmp_path / f"{card[0]}.json").write_text(json.dumps({"format": 1, "shapes": shapes}))
    monkeypatch.setattr(tiles, "TABLES", tmp_path)
    tiles.table.cache_clear()
    tiles.choose.cache_clear()
    shape = tiles.Shape("plain", torch.bfloat16, 16, 2048, 8192)
    assert tiles.choose(install(*card), shape) == (tiles.Tile(**tile), True)
