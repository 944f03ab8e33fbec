"""Falcon's training sequences, losses and optimiser."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import visionkern as vk
from visionkern.data.annotations import read_dataset
from visionkern.models.falcon import losses as falcon_losses
from visionkern.models.falcon.perception_recipe import FalconPerceptionRecipe
from visionkern.models.falcon.sequences import STAGES, UNTAUGHT, key_ranges, perception, raster_order
from visionkern.models.training.bins import bin_loss
from visionkern.models.training.muon import MuonAdamW

QUERIES = [("cat", [1, 0]), ("dog", []), ("cup", [2])]


def document(falcon, queries=QUERIES, stage="2", positions=1024):
    return perception(falcon.vocabulary, 4, queries, STAGES[stage], True, positions)


def visible(documents):
    ranges = key_ranges(documents)
    keys = torch.arange(len(ranges))
    return ((keys >= ranges[..., :1]) & (keys < ranges[..., 1:])).any(1)


def taught(falcon, made):
    return [falcon.vocabulary.tokenizer.id_to_token(x).strip("<|>") for x in made.labels if x != UNTAUGHT]


def test_only_answers_are_taught_once_queries_are_isolated(falcon):
    triple, end = ["coord", "size", "seg"], "end_of_query"
    answers = ["presence", *triple, *triple, end], ["absence", end], ["presence", *triple, end]
    assert taught(falcon, made := document(falcon)) == [x for answer in answers for x in answer]
    assert made.instances == [1, 0, 2]
    asked = (
        ["start_of_query", text, "REF_SEG", *its] for (text, _), its in zip(QUERIES, answers, strict=True)
    )
    assert taught(falcon, document(falcon, stage="1")) == [
        *(x for each in asked for x in each),
        "end_of_text",
    ]


def test_an_isolated_query_sees_what_it_would_alone_and_in_stage_one_all_before_it(falcon):
    whole, alone = document(falcon), document(falcon, QUERIES[-1:])
    seen = visible([alone, whole])[-1].nonzero()[:, 0] - len(alone.ids)
    assert [(whole.ids[i], whole.times[i]) for i in seen] == list(zip(alone.ids, alone.times, strict=True))
    together = document(falcon, stage="1")
    assert torch.equal(
        visible([together]),
        visible([together])
        | torch.ones(len(together.ids)).outer(torch.ones(len(together.ids))).tril().bool(),
    )
    assert visible([together]).triu(1).any(1).sum() == 4 + 4  # the patches, after five opening tokens


@given(st.sampled_from(list(STAGES)), st.lists(st.integers(0, 700), max_size=4), st.integers(20, 2500))
def test_no_token_passes_the_last_position_and_a_cut_answer_is_not_taught_to_end(
    falcon, stage, counts, positions
):
    made = document(falcon, [("cat", range(count)) for count in counts], stage, positions)
    assert visible([made]).sum(1).max() <= positions
    assert all(made.ids[at] == falcon.vocabulary["coord"] for at in made.centres)
    assert taught(falcon, made).count("end_of_query") <= sum(
        x <= STAGES[stage].most_instances for x in counts
    )


def test_instances_go_down_and_then_across():
    assert raster_order(torch.tensor([[0.9, 0.5, 1, 1], [0.1, 0.5, 1, 1], [0.5, 0.2, 1, 1]])) == [2, 1, 0]


def test_packing_changes_no_loss_and_half_the_queries_are_absent(falcon_peers, data):
    model, dataset = vk.load(falcon_peers["perception"][0]), read_dataset(data, split="train")
    settings = FalconPerceptionRecipe.settings_type(
        1, image_size=(96, 96), queries=2, text_encoder="none", upsampled=0.5
    )
    recipe = FalconPerceptionRecipe(model, dataset, settings)
    examples = [recipe.example(each, random.Random(i)) for i, each in enumerate(dataset.samples)]
    for name, loss in recipe(examples).items():
        torch.testing.assert_close(loss, sum(recipe([each])[name] for each in examples))
    answers = [[taught(model, each.document).count(x) for x in ("presence", "absence")] for each in examples]
    assert answers == [[0, 1], [1, 1], [1, 1]] * 2


def test_targets_are_the_nearest_bins():
    boxes = torch.rand(500, 4) * 0.99 + 0.005
    decoded = falcon_losses.as_decoded(boxes, 1024, 1024)
    assert (decoded - boxes)[:, :2].abs().max() <= 0.5 / 1024
    assert (decoded / boxes)[:, 2:].log2().abs().max() <= 5.01 / 1023
    assert torch.equal(falcon_losses.as_decoded(decoded, 1024, 1024), decoded)


def test_a_blurred_target_is_least_missed_by_a_bump_on_its_bin():
    logits, bins = torch.randn(3, 100), torch.tensor([0, 40, 99])
    torch.testing.assert_close(
        bin_loss(logits.log_softmax(1), bins, 0), F.cross_entropy(logits, bins, reduction="sum")
    )
    bump = (-((torch.arange(100) - bins[:, None]) / 2).square() / 2).requires_grad_()
    bin_loss(bump.log_softmax(1), bins, 0.02).backward()
    assert bump.grad.abs().max() < 1e-6


def test_the_gram_loss_is_the_change_in_the_cosines_between_patches():
    ours, theirs = torch.randn(2, 30, 8)
    cosines = [F.cosine_similarity(x[:, None], x, 2) for x in (ours, theirs)]
    torch.testing.assert_close(falcon_losses.gram_loss(ours, theirs), F.mse_loss(*cosines))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_steps_as_torchs_own_and_adamw_takes_the_rest():
    ours = torch.nn.Linear(12, 30)
    theirs, before = copy.deepcopy(ours), ours.weight.detach().clone()
    groups = [{"params": [ours.weight], "muon": True}, {"params": [ours.bias]}]
    optimizers = (
        MuonAdamW(groups, lr=0.01, weight_decay=0.1),
        torch.optim.Muon([theirs.weight], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs.bias], 0.01, weight_decay=0.1),
    )
    for _ in range(4):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.bias, theirs.bias)
    # torch iterates in bfloat16.
    assert (ours.weight - theirs.weight).norm() < 0.03 * (theirs.weight - before).norm()
