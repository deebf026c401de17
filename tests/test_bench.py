"""What `./dev bench` reads from parity. The figures themselves are never asserted."""

import json

from helpers import PICTURES, shallow


def test_the_engine_is_timed_stage_by_stage_and_in_slots(parity):
    words = ("time", *shallow("qwen2_5_vl"), "--unqualified", "--image", PICTURES / "wide.png")
    laps = json.loads(parity(*words, "--until", "vision.layer.1", "--max-new-tokens", 6).stdout)
    assert sorted(laps, key=laps.get)[-3:] == ["vision.embed", "vision.layer.0", "vision.layer.1"]
    rounds = parity("time", *shallow("llama"), "--unqualified", "--prompt=Hi", "--slots=4", "--rounds=2")
    assert [list(json.loads(line)) for line in rounds.stdout.splitlines()] == [["tokens_per_second"]] * 2
