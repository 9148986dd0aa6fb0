"""The Trainer gives the model's layout to an algorithm that works by layer."""

import torch

import fewsync
from tests.huggingface.support import make_lm, make_trainer


def test_muon_orthogonalises_a_hidden_matrix_and_not_the_embedding(tmp_path):
    arguments = {"max_steps": 1, "learning_rate": 0.01, "weight_decay": 0.0}
    trainer = make_trainer(
        tmp_path, arguments, algorithm=fewsync.LocalMuon(), sync_every=1, inner=False
    )
    trainer.train()
    before = make_lm().state_dict()
    steps = {n: (p.detach() - before[n]) / 0.01 for n, p in trainer.model.named_parameters()}
    layout = fewsync.algorithms.model_layout(trainer.model)
    assert layout.hidden
    for name in layout.hidden:
        scale = max(1, steps[name].shape[0] / steps[name].shape[1]) ** 0.5
        assert 0.6 < torch.linalg.matrix_norm(steps[name], 2) / scale < 1.3
    for name in layout.embeddings:  # Adam's first step moves each coordinate by the rate.
        assert 0.99 < steps[name].abs().max() < 1.01
