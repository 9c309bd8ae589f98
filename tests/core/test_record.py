import dataclasses
import pickle

import pytest

from shapeprobe.core.record import Record, record


@record
class ExampleRecord(Record):
    score: float | None
    inner: "ExampleRecord | None" = None
    hidden: int = dataclasses.field(default=0, repr=False)


def test_record_is_immutable_mapping_of_its_json_keys():
    example = ExampleRecord(score=None, inner=ExampleRecord(score=0.5))
    assert example.to_dict() == {"score": None, "inner": {"score": 0.5}} == pickle.loads(pickle.dumps(example))
    assert (
        example["inner"]["score"] == example.inner.score
        and "inner" not in example.inner
        and example.get("hidden") is None
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        example.score = 1
