import os
import signal

import psutil
import pytest
from toys import weights

from gres_gym import GresError, compare
from gres_gym.internals import ray_on_loopback

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture(scope="module")
def address():
    """A real cluster of two nodes on the loopback address, one CPU each."""
    with ray_on_loopback():
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "object_store_memory": 10**8}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            yield cluster.address
        finally:
            cluster.shutdown()


def actors():
    return [child for child in psutil.Process().children(recursive=True) if child.name().startswith("ray::_Actor")]


@pytest.mark.parametrize("algo", ["gres", "gres-plus"])
def test_two_nodes_give_the_same_policy_also_when_a_worker_is_killed(train, address, algo):
    nodes = set()

    def kill_one(now):
        if now.generation == 3:
            nodes.update(actor.ppid() for actor in actors())
            os.kill(actors()[0].pid, signal.SIGKILL)

    options = {"steps": 12_000, "brief_replay": True}
    spread = train(algo, "Pendulum-v1", **options, backend="ray", address=address, callbacks=[kill_one])
    assert (spread.backend, spread.workers, len(nodes)) == ("ray", 2, 2)
    assert (weights(spread) == weights(train(algo, "Pendulum-v1", **options, backend="gymnasium"))).all()


def test_an_env_that_raises_on_a_node_shows_its_traceback(train, address, tmp_path):
    (tmp_path / "fuse").touch()
    with pytest.raises(GresError, match="the simulator fell over"):
        train(
            "es",
            "toys:Failing-v0",
            env_kwargs={"how": "raise", "fuse": str(tmp_path / "fuse"), "spared": os.getpid()},
            backend="ray",
            address=address,
        )


@pytest.mark.slow
def test_a_comparisons_runs_are_spread(address):
    options = {"steps": 3000, "seeds": 2, "settings": {"eval_episodes": 3}}
    spread = compare(["es", "gres"], "CartPole-v1", backend="ray", address=address, **options)
    assert [row.returns for row in spread.rows] == [
        row.returns for row in compare(["es", "gres"], "CartPole-v1", cores=1, **options).rows
    ]
