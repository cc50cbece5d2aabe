import errno
import json
import os
import signal
import sys

import numpy as np
import numpyro.distributions as dist
import pytest
from runs import (
    Y,
    assert_identical,
    build_count_model,
    build_exact_model,
    build_learned_noise_model,
    run_python,
    sample,
)

import concept_bayes as cb
from concept_bayes.inference.driver import BlockRunner
from concept_bayes.storage.probes import compute_fingerprint

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def read_files(path):
    return {entry.name: entry.read_bytes() for entry in path.iterdir()}


class BlockCounter:
    """Counts the blocks that are run, and can interrupt a run at one of them."""

    def __init__(self, monkeypatch):
        self.count, self.stop_at, self.hook = 0, None, lambda: None
        advance = BlockRunner.__call__

        def run_counted(runner, task):
            self.count += 1
            if self.count == self.stop_at:
                raise KeyboardInterrupt
            self.hook()
            return advance(runner, task)

        monkeypatch.setattr(BlockRunner, "__call__", run_counted)

    def interrupt(self, after, model, **settings):
        self.count, self.stop_at = 0, after + 1
        with pytest.raises(KeyboardInterrupt):
            sample(model, **settings)
        self.count, self.stop_at = 0, None


@pytest.fixture
def blocks(monkeypatch):
    return BlockCounter(monkeypatch)


@pytest.mark.parametrize("build", [build_exact_model, build_learned_noise_model, build_count_model])
def test_resume_gives_draws_of_uninterrupted_run(build, path, blocks):
    settings = {"num_samples": 160 if build is build_count_model else 1100}
    for after in (1, 2, 3):
        blocks.interrupt(after, build(), checkpoint=path, **settings)
    resumed = sample(build(), checkpoint=path, **settings)
    remaining, blocks.count = blocks.count, 0
    assert_identical(resumed, sample(build(), **settings))
    assert remaining < blocks.count


@posix
@pytest.mark.parametrize(
    ("name", "build"), [("SIGKILL", build_learned_noise_model), ("SIGINT", build_exact_model)]
)
def test_resume_after_signal_during_write(name, build, path, blocks):
    code = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
calls, fsync = iter(range(1000)), os.fsync
os.fsync = lambda file: os.kill(os.getpid(), signal.{name}) if next(calls) == 8 else fsync(file)
runs.sample(runs.{build.__name__}(), num_samples=1000, checkpoint=sys.argv[1])
"""
    assert run_python(code, path).returncode == -getattr(signal, name)
    resumed = sample(build(), num_samples=1000, checkpoint=path)
    remaining, blocks.count = blocks.count, 0
    assert_identical(resumed, sample(build(), num_samples=1000))
    assert 0 < remaining < blocks.count
    assert not list(path.glob("*.part"))


@posix
def test_resume_after_file_size_limit(path):
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, 70_000))
runs.sample(runs.build_exact_model(), checkpoint=sys.argv[1])
"""
    assert "the same call resumes" in run_python(code, path).stderr
    assert max(map(len, read_files(path).values())) == 70_000  # a block is cut short
    assert_identical(sample(build_exact_model(), checkpoint=path), sample(build_exact_model()))


@pytest.mark.parametrize("failing", range(7))
def test_resume_after_full_disk_at_any_write(failing, path, monkeypatch):
    calls = iter(range(1000))

    def fsync(file):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="cannot be written") as caught:
        sample(build_exact_model(), checkpoint=path)
    assert caught.value.errno == errno.ENOSPC
    assert_identical(sample(build_exact_model(), checkpoint=path), sample(build_exact_model()))


@pytest.mark.parametrize(
    ("build", "short", "long"),
    [(build_exact_model, 270, 600), (build_learned_noise_model, 270, 600), (build_count_model, 70, 120)],
)
def test_extension_equals_longer_run(build, short, long, path):
    first = sample(build(), num_samples=short, checkpoint=path)
    extended = sample(build(), num_samples=long, checkpoint=path)
    assert_identical(extended, sample(build(), num_samples=long))
    np.testing.assert_array_equal(extended.run.fields["h"][:, :short], first.run.fields["h"])


def test_checkpoint_rejects_other_plan(path):
    first = sample(build_exact_model(), checkpoint=path, plan={"solver": "banded"})
    with pytest.raises(ValueError, match="made with sampler='banded"):
        sample(build_exact_model(), checkpoint=path)
    assert_identical(sample(build_exact_model(), checkpoint=path, plan=first.info["plan"]), first)


def test_finished_run_is_read_without_sampling(path, blocks):
    first, blocks.count = sample(build_exact_model(), num_samples=5000, checkpoint=path), 0
    assert_identical(sample(build_exact_model(), num_samples=5000, checkpoint=path), first)
    assert blocks.count == 0
    assert len(read_files(path)) <= 6


@pytest.mark.parametrize(("longer", "keep"), [(1000, 50), (730, 50), (750, 75), (2000, 7)])
def test_extension_of_thinned_run_keeps_requested_fields_and_all_moments(longer, keep, path):
    sample(build_exact_model(), num_samples=500, keep=50, checkpoint=path)
    for _ in range(2):
        run, unthinned = (
            sample(build_exact_model(), num_samples=longer, keep=keep, checkpoint=path).run,
            sample(build_exact_model(), num_samples=longer).run,
        )
        assert (
            len(run.kept_indices) == keep and np.diff(run.kept_indices, prepend=-1).max() <= 2 * longer / keep
        )
        np.testing.assert_array_equal(run.fields["h"], unthinned.fields["h"][:, run.kept_indices])
        np.testing.assert_array_equal(run.moments["h"], unthinned.moments["h"])


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (lambda: build_exact_model(Y + 1e-12), {}, "other data"),
        (lambda: build_exact_model(size=21), {}, "another model"),
        (build_exact_model, {"seed": 1}, "seed=0, not 1"),
        (build_exact_model, {"beta": 2}, "beta=1.0, not 2.0"),
        (build_exact_model, {"num_chains": 3}, "num_chains=2, not 3"),
        (build_exact_model, {"method": "nuts"}, "method='auto'"),
        (build_exact_model, {"device": "cpu"}, "device=None, not 'cpu'"),
        (build_exact_model, {"init": {"noise": 1}}, "init=None, not"),
        (build_exact_model, {"num_samples": 100}, "more than num_samples"),
        (build_exact_model, {"keep": None}, "Lower keep="),
    ],
)
def test_checkpoint_rejects_other_run_and_stays_unchanged(model, settings, cause, path):
    sample(build_exact_model(), keep=60, checkpoint=path)
    before = read_files(path)
    with pytest.raises(ValueError, match=f"{cause}.*another path"):
        sample(model(), checkpoint=path, **{"keep": 60} | settings)
    assert read_files(path) == before


@pytest.mark.parametrize("name", ["notes.txt", "run.json", "chain-0.npz"])
def test_checkpoint_rejects_foreign_path_and_leaves_it_unchanged(name, tmp_path):
    (tmp_path / name).write_text("[1, 2]")
    for target in (tmp_path, tmp_path / name):
        with pytest.raises(ValueError, match="not a checkpoint"):
            sample(build_exact_model(), checkpoint=target)
    assert read_files(tmp_path) == {name: b"[1, 2]"}


@pytest.mark.parametrize("name", ["chain-0.draws", "chain-1.npz"])
@pytest.mark.parametrize("damage", [lambda data: data[:-900], lambda data: data[:400] + b"flip" + data[404:]])
def test_checkpoint_rejects_damaged_archive(name, damage, path):
    sample(build_exact_model(), checkpoint=path)
    (path / name).write_bytes(damage((path / name).read_bytes()))
    with pytest.raises(ValueError, match="is damaged"):
        sample(build_exact_model(), checkpoint=path)


def test_checkpoint_rejects_concurrent_process(path, blocks):
    others = []
    blocks.hook = lambda: (
        others
        or others.append(run_python("runs.sample(runs.build_exact_model(), checkpoint=sys.argv[1])", path))
    )
    assert_identical(sample(build_exact_model(), checkpoint=path), sample(build_exact_model()))
    assert "Another run is using" in others[0].stderr


def test_rejected_model_leaves_no_checkpoint(path):
    h = cb.Field("h", cb.Grid(x=5))
    with pytest.raises(ValueError, match="improper"):
        sample(cb.smooth(h, sd=1) & cb.observe(h[:1], [1.0], sd=1), checkpoint=path)
    assert not path.exists()
    with pytest.raises(TypeError, match="path of a directory"):
        sample(build_exact_model(), checkpoint=True)


USER_CODE = """
import jax, jax.numpy as jnp, numpyro.distributions as dist
from scipy.sparse.linalg import LinearOperator

class Wide(dist.Normal):
    pass

def build(gain=1.0, table=1.0, inner=1.0, width=1.0, blur=1.0, rate=1.0):
    h, weights = cb.Field("h", cb.Grid(x=3000)), np.full(3000, table)
    nested = jax.jit(lambda x: x * np.linspace(0, inner, 3000))
    on_host = lambda x: jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    operator = LinearOperator((3000, 3000), lambda x: blur * x, lambda x: blur * x)
    e = cb.apply(lambda x: gain * weights * jax.nn.relu(nested(x)) + on_host(weights), cb.matmul(operator, h))
    family = lambda value: dist.Laplace(value, rate)
    return cb.near(h, cb.Param("level", Wide(0.0, width)), sd=1) & cb.observe(e, np.ones(3000), family=family)
"""


def test_fingerprint_depends_on_user_code_and_not_on_process():
    scope = {"cb": cb, "np": np}
    exec(USER_CODE, scope)
    expected = compute_fingerprint(scope["build"]())
    for change in ("gain", "table", "inner", "width", "blur", "rate"):
        assert compute_fingerprint(scope["build"](**{change: 2.0})) != expected, change
    other = run_python(
        "from concept_bayes.storage.probes import compute_fingerprint\n"
        f"{USER_CODE}\nprint(compute_fingerprint(build()))"
    )
    assert other.stdout.strip() == expected, other.stderr


def edit_manifest(path):
    manifest = json.loads((path / "run.json").read_text())
    (path / "run.json").write_text(json.dumps(manifest | {"seed": manifest["seed"] + 1}))


def copy_chain(path):
    for suffix in ("draws", "npz"):
        (path / f"chain-1.{suffix}").write_bytes((path / f"chain-0.{suffix}").read_bytes())


def shorten_array_header(path):
    """A ZIP member's CRC is verified only if the member is read to its end."""
    log = path / "chain-0.draws"
    assert b"(250, 20)" in log.read_bytes()
    log.write_bytes(log.read_bytes().replace(b"(250, 20)", b"(  1, 20)"))


@pytest.mark.parametrize(
    "damage", [edit_manifest, copy_chain, shorten_array_header, lambda path: (path / "run.json").unlink()]
)
def test_checkpoint_rejects_well_formed_damage(damage, path):
    sample(build_exact_model(), checkpoint=path)
    damage(path)
    with pytest.raises(ValueError, match="is damaged"):
        sample(build_exact_model(), checkpoint=path)


class CustomCategorical(dist.CategoricalProbs):
    pass


def test_fingerprint_distinguishes_discrete_and_continuous_priors():
    priors = [
        build(p)
        for p in (0.3, 0.4)
        for build in (
            lambda p: dist.Categorical(np.array([p, 1 - p])),
            lambda p: CustomCategorical(np.array([p, 1 - p])),
            lambda p: dist.Binomial(3, p),
            lambda p: dist.TruncatedNormal(low=p),
        )
    ]
    params = [cb.Param("k", prior) for prior in priors]
    h = cb.Field("h", cb.Grid(x=1))
    models = [cb.near(h, param, sd=1) for param in params]
    assert len(set(map(compute_fingerprint, models))) == len(priors)
