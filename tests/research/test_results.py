"""The committed results in docs/papers/."""

import json
from pathlib import Path

import pytest

from demur.research import catalogue
from demur.research.claims import HELD, NOT_CHECKED, NOT_HELD, Training

ROOT = Path(__file__).parents[2]
RESULTS = {path.stem: json.loads(path.read_text()) for path in ROOT.glob("docs/papers/*.json")}


@pytest.mark.parametrize("name", sorted(name for name in RESULTS if RESULTS[name]["claims"]))
def test_each_verdict_is_on_a_declared_claim_and_follows_from_its_record(name):
    result = RESULTS[name]
    own = ROOT / "benchmarks" / f"{result['experiment']}.toml"
    declared = catalogue.find(str(own) if own.exists() else result["experiment"])
    assert [one["text"] for one in result["claims"]] == [one.text for one in declared.claims]
    cells = [cell for table in result["tables"] for row in table["rows"] for cell in row["cells"]]
    networks = [Training(**one) for cell in cells for one in cell["networks"]]
    learnt = {network.accuracy for network in networks if network.obstacle is None}
    for claim in result["claims"]:
        if claim["verdict"] == NOT_CHECKED:
            assert claim["reason"]
            continue
        assert claim["accuracy"] in learnt
        lead = claim["gap"] + claim["margin"]
        assert (claim["verdict"] == HELD) == (lead > claim["reach"])
        assert (claim["verdict"] == NOT_HELD) == (lead < -claim["reach"])
