from hf_clm import ClmCollator


def test_the_collator_masks_by_length_and_never_by_id():
    even = ClmCollator(2)([{"input_ids": [5, 2]}, {"input_ids": [2, 2]}])
    assert even.keys() == {"input_ids", "labels"} and even["labels"].tolist() == [[5, 2], [2, 2]]
    ragged = ClmCollator(2)([{"input_ids": [5, 6, 2]}, {"input_ids": [0, 7, 2], "attention_mask": [0, 1, 1]}])
    assert {name: value[1].tolist() for name, value in ragged.items()} == {
        "input_ids": [7, 2, 2],
        "labels": [7, 2, -100],
        "attention_mask": [1, 1, 0],
    }
