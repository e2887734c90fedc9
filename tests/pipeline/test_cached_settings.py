"""What a call caches by its settings or columns never reaches a call with others."""

import gc
import json
import weakref

import numpy as np
import pytest

import hitmill

HITS = {"x": [1, 2, 5], "y": [1, 1, 1], "charge": [1, 2, 4]}


def get_stored_settings(**settings):
    return json.loads(hitmill.cluster(HITS, **settings).clusters.schema.metadata[b"hitmill"])


def test_equal_values_of_different_types_are_validated_apart():
    assert [repr(get_stored_settings(min_charge=value)["min_charge"]) for value in (1, 1.0)] == ["1", "1.0"]
    hitmill.cluster(HITS, columns={"event": None})
    with pytest.raises(hitmill.InputError, match="setting columns"):
        hitmill.cluster(HITS, columns=[("event", None)])


def test_nested_setting_that_was_changed_in_place_takes_effect():
    stages = [{"radius": 1}]
    assert len(hitmill.cluster(HITS, stages=stages).clusters) == 2
    stages[0]["radius"] = 9
    assert len(hitmill.cluster(HITS, stages=stages).clusters) == 1


def test_settings_with_table_do_not_keep_it_alive():
    reference = weakref.ref(x := np.array([5]))
    assert hitmill.cluster(HITS, mask={"x": x, "y": np.array([1])}).counters.hits_masked == 1
    del x
    gc.collect()
    assert reference() is None


def test_layout_defaults_do_not_reach_other_tables():
    pybar = {name: [0, 0] for name in ("event_number", "relative_BCID", "row")} | {
        "column": [1, 2],
        "tot": [0, 2],
    }
    plain = {"x": [1, 2], "y": [0, 0], "charge": [0, 2]}
    for _ in range(2):
        assert [hitmill.cluster(hits).clusters["x"][0].as_py() for hits in (pybar, plain)] == [1.75, 2.0]
