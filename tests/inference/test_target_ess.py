"""``target_ess=``, which extends a run."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runs import assert_identical, build_exact_model, build_learned_noise_model, sample

from concept_bayes.inference import options
from concept_bayes.storage.checkpoint import Checkpoint


def test_extended_run_reaches_target_and_equals_run_of_that_length():
    post = sample(build_learned_noise_model(), num_samples=100, target_ess=1500)
    figures = post.diagnose().figures
    assert min(figures["ess_bulk"], figures["ess_tail"]) >= 1500
    assert_identical(post, sample(build_learned_noise_model(), num_samples=post.info["num_samples"]))


def test_thinned_run_resumes_from_interrupted_extension(tmp_path, monkeypatch):
    settings, write_block = {"num_samples": 250, "target_ess": 4000, "keep": 50}, Checkpoint.write_block
    expected = sample(build_exact_model(), **settings)
    unthinned = sample(build_exact_model(), num_samples=expected.info["num_samples"]).run
    assert len(expected.run.kept_indices) == 50
    np.testing.assert_array_equal(
        expected.run.fields["h"], unthinned.fields["h"][:, expected.run.kept_indices]
    )

    def interrupt_in_extension(self, snapshot, records):
        write_block(self, snapshot, records)
        if snapshot.iteration == 750:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "write_block", interrupt_in_extension)
        sample(build_exact_model(), checkpoint=tmp_path / "run", **settings)
    for _ in range(2):
        with ThreadPoolExecutor(2) as pool:
            resumed = sample(build_exact_model(), checkpoint=tmp_path / "run", executor=pool, **settings)
        assert_identical(resumed, expected)


def test_diagnosis_fails_if_limit_is_reached(monkeypatch):
    monkeypatch.setattr(options, "MAX_DRAWS", 2000)
    post = sample(build_exact_model(), num_samples=250, target_ess=5000)
    assert 500 < post.info["num_samples"] <= 1000
    assert "below target_ess=5000" in str(post.diagnose().problems[0])
