import pytest

from tests import zoo
from tests.support import ROOT, torchrun

CASES = (
    "columns_then_rows",
    "uneven_columns_and_tokens_that_are_gathered",
    "shards_that_train_are_declined",
    "a_shard_taken_without_gradients_has_none",
    "ddp_whose_buckets_split_the_graph",
    "fsdp2",
    "compiled_model_under_ddp",
    "compiled_model_in_shards",
    "ranks_with_other_clocks_and_folders_share_one_verdict",
    "tp_plan",
)


@pytest.mark.slow
@pytest.mark.oldest
def test_two_ranks_give_the_result_of_one(tmp_path):
    model = zoo.build(zoo.FAMILIES["llama"])
    model.resize_token_embeddings(212)  # transformers 5.17 shards no head unevenly
    model.save_pretrained(tmp_path)
    output = torchrun(ROOT / "tests/distributed/ranks.py", tmp_path, *CASES).stdout
    assert [output.count(f"{case} passed") for case in CASES] == [2] * len(CASES)
